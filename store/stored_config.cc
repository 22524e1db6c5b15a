#include "store/stored_config.h"

#include <fmt/ranges.h>
#include <glog/logging.h>
#include <google/protobuf/text_format.h>

#include "model/config.h"
#include "proto/rule.pb.h"
#include "runtime/error.h"
#include "runtime/io/choice.h"

namespace deeppipe {
namespace {

namespace pb = google::protobuf;

std::string ValueOf(const pb::Message& section, const pb::FieldDescriptor& field) {
  std::string text;
  pb::TextFormat::PrintFieldValueToString(section, &field, -1, &text);
  return text;
}

// As a user would write it.
std::string Shown(const pb::Message& section, const pb::FieldDescriptor& field) {
  const pb::Reflection& access = *section.GetReflection();
  if (field.is_repeated()) {
    std::vector<std::string> values(access.FieldSize(section, &field));
    for (int i = 0; i < std::ssize(values); ++i) {
      pb::TextFormat::PrintFieldValueToString(section, &field, i, &values[i]);
    }
    return values.empty() ? "unset" : fmt::format("{}", fmt::join(values, ","));
  }
  const bool has_default = field.has_default_value() && field.containing_oneof() == nullptr;
  if (!has_default && !access.HasField(section, &field)) return "unset";
  const bool is_text = field.cpp_type() == pb::FieldDescriptor::CPPTYPE_STRING;
  return is_text ? access.GetString(section, &field) : ValueOf(section, field);
}

void SetDefaults(pb::Message& section) {
  const pb::Descriptor& type = *section.GetDescriptor();
  for (int i = 0; i < type.field_count(); ++i) {
    const pb::FieldDescriptor& field = *type.field(i);
    const pb::OneofDescriptor* choice = field.containing_oneof();
    if (!field.has_default_value()) continue;
    if (choice != nullptr && section.GetReflection()->HasOneof(section, choice)) continue;
    CHECK(pb::TextFormat::ParseFieldValueFromString(ValueOf(section, field), &field, &section));
  }
}

using Fixed = proto::Rule::Fixed;

Fixed FixedOf(const pb::FieldDescriptor& field, Fixed otherwise) {
  const proto::Rule& rule = field.options().GetExtension(proto::rule);
  return rule.has_fixed() ? rule.fixed() : otherwise;
}

// An imported model has not been trained here, so such a key is not fixed for it yet.
bool DescribesTraining(const pb::FieldDescriptor& key) {
  if (key.containing_type() != proto::TrainConfig::descriptor())
    return key.name() == "start" || key.name() == "kind";
  return key.number() != proto::TrainConfig::kInitFromFieldNumber;
}

// Refuses a key that is fixed at least as firmly as `least`, if the user has set it to another
// value than the checkpoint's.
void RequireStoredKeys(const proto::Config& user, const proto::Manifest& manifest, Fixed least,
                       const std::string& origin) {
  proto::Config stored = manifest.config();
  stored.mutable_model()->set_head_dim(HeadDim(stored.model()));
  std::vector<const pb::FieldDescriptor*> sections;
  user.GetReflection()->ListFields(user, &sections);
  for (const pb::FieldDescriptor* section : sections) {
    if (section->message_type() == nullptr) continue;
    const pb::Message& ours = user.GetReflection()->GetMessage(user, section);
    const pb::Message& theirs = user.GetReflection()->GetMessage(stored, section);
    std::vector<const pb::FieldDescriptor*> keys;
    ours.GetReflection()->ListFields(ours, &keys);
    for (const pb::FieldDescriptor* key : keys) {
      if (FixedOf(*key, FixedOf(*section, proto::Rule::NEVER)) < least) continue;
      if (manifest.imported() && DescribesTraining(*key)) continue;
      if (ValueOf(ours, *key) == ValueOf(theirs, *key)) continue;
      throw UserError(
          "{}.{} is {}, but the checkpoint {} has {}; leave the key out, or start a new run",
          section->name(), key->name(), Shown(ours, *key), origin, Shown(theirs, *key));
    }
  }
}

void RequireGrowth(std::string_view key, int layers, int initial, const std::string& origin) {
  if (layers >= initial && (layers > 0) == (initial > 0)) return;
  throw UserError("model.{} is {}, but {} has {}; a stack can only stay as it is or grow", key,
                  layers, origin, initial);
}

}  // namespace

std::vector<KeyChange> ChangedKeys(const proto::Config& before, const proto::Config& after) {
  std::vector<KeyChange> changes;
  const pb::Descriptor& root = *proto::Config::descriptor();
  for (int i = 0; i < root.field_count(); ++i) {
    const pb::FieldDescriptor& section = *root.field(i);
    if (section.message_type() == nullptr) continue;
    for (int j = 0; j < section.message_type()->field_count(); ++j) {
      const pb::FieldDescriptor& key = *section.message_type()->field(j);
      const auto shown = [&](const proto::Config& config) {
        return Shown(config.GetReflection()->GetMessage(config, &section), key);
      };
      KeyChange change = {fmt::format("{}.{}", section.name(), key.name()), shown(before),
                          shown(after)};
      if (change.before != change.after) changes.push_back(std::move(change));
    }
  }
  return changes;
}

proto::Config OverStoredConfig(const proto::Config& user, const proto::Manifest& manifest,
                               const std::string& origin) {
  RequireStoredKeys(user, manifest, proto::Rule::BY_RUN, origin);
  const proto::Config& stored = manifest.config();
  proto::Config config = stored;
  config.clear_pipeline();
  config.clear_runtime();
  if (!user.train().data_weights().empty()) config.mutable_train()->clear_data_weights();
  config.MergeFrom(user);
  // A run keeps its precision when it moves to other hardware.
  if (ChoiceOf<proto::TrainConfig::Precision>(config.train().precision()) ==
      proto::TrainConfig::AUTO) {
    config.mutable_train()->set_precision(stored.train().precision());
  }
  return config;
}

proto::Config OverInitialModel(const proto::Config& user, const proto::Manifest& manifest,
                               const std::string& origin) {
  RequireStoredKeys(user, manifest, proto::Rule::BY_WEIGHTS, origin);
  const proto::Config& initial = manifest.config();
  proto::Config config;
  *config.mutable_model() = initial.model();
  config.MergeFrom(user);
  const proto::ModelConfig& model = config.model();
  RequireGrowth("encoder_layers", model.encoder_layers(), initial.model().encoder_layers(), origin);
  RequireGrowth("decoder_layers", model.decoder_layers(), initial.model().decoder_layers(), origin);
  return config;
}

proto::Config ConfigToStore(proto::Config config, const ModelSpec& spec) {
  config.mutable_train()->set_precision(spec.PrecisionWord());
  config.set_format_version(config.format_version());
  if (spec.block.rotary) {
    config.mutable_model()->set_kv_heads(spec.kv_heads());
    config.mutable_optimizer()->set_decay_vectors(spec.decay_vectors);
  }
  SetDefaults(*config.mutable_model());
  SetDefaults(*config.mutable_train());
  SetDefaults(*config.mutable_optimizer());
  return config;
}

}  // namespace deeppipe
