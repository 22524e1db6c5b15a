#include "store/transformers/target.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>
#include <stdexcept>
#include <utility>

#include "model/config.h"
#include "runtime/io/choice.h"
#include "store/transformers/llama.h"

namespace deeppipe::transformers {
namespace {

using Json = nlohmann::ordered_json;

std::string Replaced(std::string name, std::string_view from, std::string_view to) {
  const size_t at = name.find(from);
  return at == std::string::npos ? name : name.replace(at, from.size(), to);
}

// Turns LayerNorm(alpha x + f(x)) into plain Post-LN. Each norm's output is made alpha times as
// large, and the matrices that read it as much smaller. No norm comes before a stack's first
// sublayer, so its branch is divided instead, which changes only the effect of that norm's epsilon.
double FoldFactor(const ModelSpec& spec, const TensorInfo& tensor) {
  if (!tensor.layer) return 1;
  const auto [stack, layer] = *tensor.layer;
  const double alpha = spec.scheme(stack).alpha;
  const int layers = stack == Stack::kEncoder ? spec.depth.encoder : spec.depth.decoder;
  const std::string name = tensor.name.substr(tensor.layer->Prefix().size());
  if (layer + 1 == layers && name.starts_with("final_layer_norm.")) return 1;
  if (name.find("_layer_norm.") != std::string::npos) return alpha;
  if (layer == 0 && name.starts_with("self_attn.")) {
    return name.starts_with("self_attn.out_proj.") ? 1 / alpha : 1;
  }
  static const std::set<std::string> kReadTheStream = {
      "self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight",
      "encoder_attn.q_proj.weight", "ffn.fc1.weight"};
  return kReadTheStream.contains(name) ? 1 / alpha : 1;
}

class Builder {
 public:
  Builder(const proto::Manifest& manifest, int most_tokens)
      : manifest_(manifest), spec_(SpecOf(manifest.config())), most_tokens_(most_tokens) {}

  const ModelSpec& spec() const { return spec_; }

  // Marian would also do, but it loses our positions when it is saved again.
  Target Fsmt() const {
    Target target = {"FSMTForConditionalGeneration"};
    target.config = TwoStacks("fsmt");
    // With a cache, its forward pass reads only the last token. Generating turns the cache on.
    target.config.update({{"src_vocab_size", spec_.vocabulary},
                          {"tgt_vocab_size", spec_.vocabulary},
                          {"langs", Json::array({"source", "target"})},
                          {"use_cache", false}});
    target.tensors = Folded([](const std::string& name) { return "model." + name; });
    for (const char* stack : {"encoder", "decoder"}) {
      target.tensors.push_back(Positions(fmt::format("model.{}.embed_positions.weight", stack)));
    }
    return target;
  }

  Target M2m100() const {
    const auto rename = [](const std::string& name) {
      return "model." + Replaced(name, "decoder.embed_tokens", "shared");
    };
    return {.class_name = "M2M100ForConditionalGeneration",
            .config = TwoStacks("m2m_100"),
            .tensors = Folded(rename)};
  }

  Target Xglm() const {
    Target target = {"XGLMForCausalLM"};
    target.config = Stock("xglm");
    target.config.update({{"d_model", spec_.hidden},
                          {"ffn_dim", spec_.ffn},
                          {"num_layers", spec_.depth.decoder},
                          {"attention_heads", spec_.heads},
                          {"scale_embedding", true}});
    target.tensors = Folded([](const std::string& name) {
      return Replaced(Replaced(name, "decoder.output_projection", "lm_head"), "decoder.", "model.");
    });
    return target;
  }

  // It does not scale its embeddings, so the tables take that factor and the last norm undoes it.
  Target Opt() const {
    Target target = {"OPTForCausalLM"};
    target.config = Stock("opt");
    target.config.update({{"hidden_size", spec_.hidden},
                          {"ffn_dim", spec_.ffn},
                          {"num_hidden_layers", spec_.depth.decoder},
                          {"num_attention_heads", spec_.heads},
                          {"do_layer_norm_before", false}});
    target.tensors = Folded([](const std::string& name) {
      return Replaced("model." + name, "model.decoder.output_projection", "lm_head");
    });
    const std::string last_norm =
        fmt::format("model.decoder.layers.{}.final_layer_norm.", spec_.depth.decoder - 1);
    for (TargetTensor& tensor : target.tensors) {
      if (tensor.stored && !tensor.stored->layer) tensor.factor *= std::sqrt(spec_.hidden);
      if (tensor.exported.name.starts_with(last_norm)) tensor.factor /= std::sqrt(spec_.hidden);
    }
    target.tensors.push_back(Positions("model.decoder.embed_positions.weight"));
    return target;
  }

  Target Llama(const Family& family) const {
    Target target = {.class_name = std::string(family.class_name),
                     .config = LlamaConfig(manifest_, family),
                     .tensors = Tensors()};
    target.config["max_position_embeddings"] = most_tokens_;
    for (TargetTensor& tensor : target.tensors)
      tensor.exported.name = LlamaName(tensor.exported.name);
    return target;
  }

  Target Own(const std::string& task) const {
    Target target = {.class_name = "DeepNetFor" + task, .stock = false};
    const Json ours = ConfigJson(manifest_);
    target.config["model_type"] = "deepnet";
    for (const char* key : {"encoder_layers", "decoder_layers", "hidden", "ffn", "heads", "norm",
                            "activation", "encoder_alpha", "decoder_alpha", "block", "norm_eps",
                            "qk_norm", "qkv_bias", "streams", "residual_blocks"}) {
      target.config[key] = ours[key];
    }
    // transformers would take `rope_theta` for a setting of its own.
    const auto [factor, window, low, high] = spec_.rope_stretch;
    target.config.update({{"kv_heads", spec_.kv_heads()},
                          {"head_dim", spec_.head_dim},
                          {"rotary_base", spec_.rope_theta},
                          {"rotary_stretch", Json::array({factor, window, low, high})}});
    const proto::CorpusInfo& corpus = manifest_.corpus();
    if (corpus.has_window()) {
      target.config["max_position_embeddings"] =
          corpus.has_sliding_window() ? std::min(most_tokens_, corpus.sliding_window())
                                      : most_tokens_;
    }
    const std::string model = "modeling_deepnet." + target.class_name;
    target.config["auto_map"] = {{"AutoConfig", "modeling_deepnet.DeepNetConfig"},
                                 {"AutoModel", model},
                                 {"AutoModelFor" + task, model}};
    target.tensors = Tensors();
    return target;
  }

 private:
  Json Stock(const char* type) const {
    return {{"model_type", type},
            {"activation_function", WordOf(spec_.activation)},
            {"max_position_embeddings", most_tokens_}};
  }

  Json TwoStacks(const char* type) const {
    Json config = Stock(type);
    config.update({{"d_model", spec_.hidden}, {"scale_embedding", true}});
    for (const auto& [stack, layers] : {std::pair<std::string, int>("encoder", spec_.depth.encoder),
                                        {"decoder", spec_.depth.decoder}}) {
      config[stack + "_layers"] = layers;
      config[stack + "_ffn_dim"] = spec_.ffn;
      config[stack + "_attention_heads"] = spec_.heads;
      config[stack + "_layerdrop"] = 0.0;
    }
    return config;
  }

  // A shared table is written once, as the last stack's.
  std::vector<TargetTensor> Tensors() const {
    const std::string table =
        spec_.depth.decoder > 0 ? "decoder.embed_tokens." : "encoder.embed_tokens.";
    std::vector<TargetTensor> tensors;
    for (ExportedTensor& tensor : ListForExport(spec_)) {
      const bool shared = spec_.share_embeddings && tensor.stored.role == Role::kEmbeddings;
      if (shared && !tensor.exported.name.starts_with(table)) continue;
      tensors.push_back({std::move(tensor.exported), std::move(tensor.stored)});
    }
    return tensors;
  }

  std::vector<TargetTensor> Folded(const std::function<std::string(std::string)>& rename) const {
    std::vector<TargetTensor> tensors = Tensors();
    for (auto& [exported, stored, factor] : tensors) {
      exported.name = rename(Replaced(exported.name, ".ffn.", "."));
      if (stored) factor = FoldFactor(spec_, *stored);
    }
    return tensors;
  }

  TargetTensor Positions(std::string name) const {
    return {{std::move(name), {most_tokens_ + 2, spec_.hidden}}};
  }

  const proto::Manifest& manifest_;
  ModelSpec spec_;
  int most_tokens_;
};

}  // namespace

// A stream that is normalised again at every sublayer is rounded more often, and by a gain whose
// own rounding error is the same each time.
NormTraits TraitsOfNorm(const proto::ModelConfig& model) {
  switch (ChoiceOf<proto::ModelConfig::Norm>(model.norm())) {
    case proto::ModelConfig::DEEPNORM:
    case proto::ModelConfig::POST_LN:
    case proto::ModelConfig::POST_LN_INIT:
      return {NormTraits::Stock::kPostLn, 64};
    case proto::ModelConfig::PRE_LN:
      return {NormTraits::Stock::kPreLn, 512};
    case proto::ModelConfig::REZERO:
      return {NormTraits::Stock::kNone, 512};
    case proto::ModelConfig::SANDWICH:
    case proto::ModelConfig::IHC:
    case proto::ModelConfig::ATTN_RES:
      return {NormTraits::Stock::kNone, 64};
    case proto::ModelConfig::KEEL:
    case proto::ModelConfig::MHC:
      return {NormTraits::Stock::kNone, 16};
  }
  throw std::logic_error("not a value of model.norm");
}

Target TargetFor(const proto::Manifest& manifest, int32_t pad_id, int most_tokens, bool own_class) {
  const Builder builder(manifest, most_tokens);
  const ModelSpec& spec = builder.spec();
  const int32_t eos = manifest.corpus().eos_id();
  const NormTraits::Stock stock = TraitsOfNorm(manifest.config().model()).stock;
  const bool pre_norm = stock == NormTraits::Stock::kPreLn;
  const bool both = spec.depth.has_both();
  const std::string task = both ? "Seq2SeqLM" : spec.depth.decoder > 0 ? "CausalLM" : "MaskedLM";
  const auto choose = [&] {
    if (own_class) return builder.Own(task);
    if (spec.block.rotary) {
      const Family* family = pre_norm && spec.depth.encoder == 0 ? FamilyFor(manifest) : nullptr;
      return family != nullptr ? builder.Llama(*family) : builder.Own(task);
    }
    if (spec.attended() != spec.hidden) return builder.Own(task);
    if (stock == NormTraits::Stock::kNone || spec.depth.decoder == 0 || pad_id != 1 || eos == 1) {
      return builder.Own(task);
    }
    if (!both) return pre_norm ? builder.Xglm() : builder.Opt();
    if (!pre_norm) return builder.Fsmt();
    return spec.share_embeddings ? builder.M2m100() : builder.Own(task);
  };
  Target target = choose();
  target.auto_class = "AutoModelFor" + task;
  target.config.update({{"architectures", Json::array({target.class_name})},
                        {"is_encoder_decoder", both},
                        {"vocab_size", spec.vocabulary},
                        {"tie_word_embeddings", spec.share_embeddings},
                        {"dropout", spec.dropout},
                        {"attention_dropout", spec.attention_dropout},
                        {"pad_token_id", pad_id},
                        {"bos_token_id", eos},
                        {"eos_token_id", eos},
                        {"decoder_start_token_id", eos}});
  return target;
}

}  // namespace deeppipe::transformers
