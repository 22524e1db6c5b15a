#include "store/transformers/model_card.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "model/config.h"
#include "model/description.h"

namespace deeppipe::transformers {
namespace {

constexpr std::string_view kCard = R"(---
library_name: transformers
pipeline_tag: {task}
tags: [deeppipe, deepnet]
---

# {title}

This model was trained with deeppipe. It has {encoder} encoder layers and {decoder} decoder layers, of width {hidden}, under the
norm `{norm}`. It has {parameters} parameters, and these are {steps}.{validation}

```python
from transformers import {auto_class}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder{trust})
model = {auto_class}.from_pretrained(folder{trust})
inputs = tokenizer([{example}], return_tensors="pt", padding=True)
{use}
```
{languages}{tokenizer}
It opens as `{class_name}`. {note}
)";

std::string Validation(const proto::Progress& progress) {
  if (!progress.has_valid_nll()) return "";
  std::string text = fmt::format("\nAt step {}, its validation loss was {:.3f} nats a token",
                                 progress.step(), progress.valid_nll());
  if (progress.has_valid_chrf())
    text += fmt::format(", and its chrF {:.1f}", progress.valid_chrf());
  return text + ".";
}

}  // namespace

std::string ModelCard(const StoredRun& stored, const Target& target,
                      const std::optional<Tokenizer>& tokenizer, const Texts& texts) {
  const proto::Manifest& manifest = stored.manifest();
  const ModelSpec spec = SpecOf(manifest.config());
  const bool translates = spec.depth.has_both();
  const bool masks = spec.depth.decoder == 0;
  std::vector<std::string> tags;
  for (const auto& language : manifest.corpus().target_languages()) {
    if (tokenizer && language.has_tag_id()) tags.push_back(tokenizer->Text(language.tag_id()));
  }
  const std::string example =
      (tags.empty() ? "" : tags.front() + " ") + "Your text" +
      (masks && tokenizer ? " " + tokenizer->Text(manifest.corpus().unk_id()) : "");
  const std::vector<int64_t> steps = stored.Steps();
  const char* note =
      !target.stock ? "Its code is in this folder."
      : spec.decoder_scheme.alpha != 1
          ? "DeepNorm's alpha is folded into the weights, so further training in "
            "transformers would be that of plain Post-LN. `export --own_class` keeps it."
          : "That class is part of transformers.";
  const auto is_tokenizers = [](const Texts::value_type& file) {
    return file.first.starts_with("tokenizer");
  };
  using fmt::arg;
  return fmt::format(
      kCard,
      arg("task", translates ? "translation"
                  : masks    ? "fill-mask"
                             : "text-generation"),
      arg("title", translates ? "A translator"
                   : masks    ? "A masked language model"
                              : "A language model"),
      arg("encoder", spec.depth.encoder), arg("decoder", spec.depth.decoder),
      arg("hidden", spec.hidden), arg("norm", manifest.config().model().norm()),
      arg("parameters", CountParameters(spec)),
      arg("steps",
          fmt::format("{} {}", steps.size() > 1 ? "their mean over steps" : "those of step",
                      fmt::join(steps, ", "))),
      arg("validation", Validation(manifest.progress())), arg("auto_class", target.auto_class),
      arg("trust", target.stock ? "" : ", trust_remote_code=True"),
      arg("example", nlohmann::json(example).dump()),
      arg("use", masks ? "print(tokenizer.batch_decode(model(**inputs).logits.argmax(-1)))"
                       : "print(tokenizer.batch_decode(model.generate(**inputs), "
                         "skip_special_tokens=True))"),
      arg("languages", tags.empty() ? ""
                                    : fmt::format("\nEach source must start with the tag of the "
                                                  "language that you want: `{}`.\n",
                                                  fmt::join(tags, "`, `"))),
      arg("tokenizer", std::ranges::any_of(texts, is_tokenizers)
                           ? ""
                           : "\nThe folder has no tokeniser, so open the one that made its "
                             "training tokens instead.\n"),
      arg("class_name", target.class_name), arg("note", note));
}

}  // namespace deeppipe::transformers
