#include "train/idle_keys.h"

#include "model/config.h"
#include "model/section.h"
#include "runtime/error.h"
#include "train/optimizer/learning_rate.h"

namespace deeppipe {
namespace {

// Whether the stack would have other constants if they were computed for a far deeper model.
bool DepthSetsConstants(proto::Config config, Stack stack) {
  const ModelSpec before = SpecOf(config);
  proto::ModelConfig& model = *config.mutable_model();
  constexpr int kFarDeeper = 1 << 20;
  stack == Stack::kEncoder ? model.set_norm_encoder_layers(kFarDeeper)
                           : model.set_norm_decoder_layers(kFarDeeper);
  const ModelSpec after = SpecOf(config);
  const auto start = [&](const ModelSpec& spec) {
    TensorTable table(spec);
    const Section layer(spec, {spec.layer_units().first + LayerId{stack, 0}.Number(spec.depth), 1},
                        table);
    std::vector<double> numbers = {spec.scheme(stack).alpha};
    for (const TensorInfo& tensor : table.tensors()) {
      numbers.insert(numbers.end(), tensor.means.begin(), tensor.means.end());
      numbers.push_back(tensor.deviation);
    }
    return numbers;
  };
  return before.depth.of(stack) > 0 && start(before) != start(after);
}

}  // namespace

std::vector<std::string> IdleKeys(const Input& input, const proto::Config& keys, bool only_plans) {
  const proto::Config& config = input.config;
  const proto::TrainConfig& train = keys.train();
  const Corpus& corpus = input.corpus;
  std::vector<std::string> clauses;
  const auto note = [&](std::string_view key, bool is_idle, std::string_view why) {
    if (is_idle) clauses.push_back(fmt::format("{} has no effect, since {}", key, why));
  };
  note("optimizer.final_lr_share",
       keys.optimizer().final_lr_share() > 0 && !NeedsTotalSteps(config.optimizer()),
       "optimizer.schedule is neither cosine nor wsd");
  note("train.skip_data_at", train.has_skip_data_at() && !config.train().has_skip_data_steps(),
       "train.skip_data_steps is unset");
  note("model.norm_encoder_layers",
       keys.model().norm_encoder_layers() > 0 && !DepthSetsConstants(config, Stack::kEncoder),
       "no constant of this model depends on it");
  note("model.norm_decoder_layers",
       keys.model().norm_decoder_layers() > 0 && !DepthSetsConstants(config, Stack::kDecoder),
       "no constant of this model depends on it");
  note("train.valid_beam", train.valid_beam() > 0 && !SpecOf(config).depth.has_both(),
       "the model is not a translator");
  note("model.start",
       keys.model().start() != proto::ModelConfig().start() && !train.init_from().empty(),
       "train.init_from gives the weights");
  note("train.growth",
       train.growth() != proto::TrainConfig().growth() && config.train().init_from().empty(),
       "train.init_from is unset");
  const proto::ModelConfig& usual = proto::ModelConfig::default_instance();
  for (const auto& [key, changed] :
       {std::pair("model.rope_original_window",
                  keys.model().rope_original_window() != usual.rope_original_window()),
        {"model.rope_low_freq_factor",
         keys.model().rope_low_freq_factor() != usual.rope_low_freq_factor()},
        {"model.rope_high_freq_factor",
         keys.model().rope_high_freq_factor() != usual.rope_high_freq_factor()}}) {
    note(key, changed && config.model().rope_factor() == 1, "model.rope_factor is 1");
  }
  // A plan is often made without the corpus.
  if (only_plans && corpus.synthetic()) return clauses;
  const bool validates = LongestValidated(config, corpus) > 0;
  constexpr std::string_view kNoValidation = "the run does not validate";
  note("train.valid_beam", train.valid_beam() > 0 && !validates, kNoValidation);
  note("train.best_by", train.best_by() != proto::TrainConfig().best_by() && !validates,
       kNoValidation);
  note("train.patience", train.patience() > 0 && !validates, kNoValidation);
  note("train.data_weights", !train.data_weights().empty() && corpus.synthetic(),
       "the data is synthetic");
  note("train.temperature", train.temperature() > 1 && corpus.train_directions.size() < 2,
       "the corpus has one direction");
  note(
      "train.sequence_tokens",
      train.has_sequence_tokens() && !only_plans && !corpus.synthetic() && !corpus.info.documents(),
      "only documents are cut into windows, and this corpus has sentences");
  return clauses;
}

void RefuseIdleArguments(const Input& input, const proto::Config& arguments, bool only_plans) {
  const std::vector<std::string> clauses = IdleKeys(input, arguments, only_plans);
  if (!clauses.empty()) throw UserError("{}; leave it out", clauses.front());
}

}  // namespace deeppipe
