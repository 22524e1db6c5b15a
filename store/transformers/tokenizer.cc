#include "store/transformers/tokenizer.h"

#include <glog/logging.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "runtime/error.h"

namespace deeppipe::transformers {
namespace {

using Json = nlohmann::json;
using Model = proto::SentencePieceModel;

constexpr const char* kSpaceMark = "\u2581";

bool IsSpecial(const Model::Piece& piece) {
  return piece.type() == Model::Piece::CONTROL || piece.type() == Model::Piece::UNKNOWN;
}

Json Replace(const char* regex, const char* content) {
  return {{"type", "Replace"}, {"pattern", {{"Regex", regex}}}, {"content", content}};
}

// CleanText unless the text is that of documents, and then SentencePiece's own rules.
Json Normalizer(const Model::Normalizer& own, bool documents) {
  Json steps = {Replace(R"(\x{FEFF})", ""),
                Replace(R"([\x{0}-\x{20}\x{7F}-\x{9F}\x{2028}\x{2029}])", " "),
                {{"type", "NFC"}}};
  if (documents) steps.clear();
  if (!own.precompiled_charsmap().empty()) {
    std::string in_base64;
    CHECK(google::protobuf::util::MessageToJsonString(own, &in_base64).ok());
    steps.push_back({{"type", "Precompiled"},
                     {"precompiled_charsmap", Json::parse(in_base64)["precompiledCharsmap"]}});
  }
  if (!documents) steps.insert(steps.end(), {Replace(" +", " "), Replace(R"(\A | \z)", "")});
  return {{"type", "Sequence"}, {"normalizers", steps}};
}

// Text that spells the name of a byte is cut, so that it cannot be taken for that byte.
Json PreTokenizer(const Model& model) {
  Json spaces = {
      {"type", "Metaspace"},
      {"replacement", kSpaceMark},
      {"prepend_scheme", model.normalizer_spec().add_dummy_prefix() ? "always" : "never"},
      {"split", false}};
  if (!model.trainer_spec().byte_fallback()) return spaces;
  const Json bytes = {{"type", "Split"},
                      {"pattern", {{"Regex", "<(?=0x[0-9A-F]{2}>)"}}},
                      {"behavior", "MergedWithPrevious"},
                      {"invert", false}};
  return {{"type", "Sequence"}, {"pretokenizers", Json::array({spaces, bytes})}};
}

Json Unigram(const Model& model, int32_t unknown) {
  constexpr double kNever = -1e4;
  Json vocabulary = Json::array();
  for (const Model::Piece& piece : model.pieces()) {
    const bool real =
        piece.type() == Model::Piece::NORMAL || piece.type() == Model::Piece::USER_DEFINED;
    vocabulary.push_back({piece.piece(), real ? piece.score() : kNever});
  }
  return {{"type", "Unigram"}, {"unk_id", unknown}, {"vocab", std::move(vocabulary)}};
}

// SentencePiece joins whichever two neighbours give the piece with the best score.
Json BytePairs(const Model& model, int32_t unknown) {
  Json ids;
  std::multimap<float, Json, std::greater<>> ranked;
  for (int id = 0; id < model.pieces_size(); ++id) ids[model.pieces(id).piece()] = id;
  for (const Model::Piece& piece : model.pieces()) {
    const std::string& text = piece.piece();
    for (size_t cut = 1; cut < text.size() && piece.type() == Model::Piece::NORMAL; ++cut) {
      if (!ids.contains(text.substr(0, cut)) || !ids.contains(text.substr(cut))) continue;
      ranked.emplace(piece.score(), Json::array({text.substr(0, cut), text.substr(cut)}));
    }
  }
  Json merges = Json::array();
  for (auto& [score, merge] : ranked) merges.push_back(std::move(merge));
  return {{"type", "BPE"},
          {"unk_token", model.pieces(unknown).piece()},
          {"fuse_unk", true},
          {"vocab", std::move(ids)},
          {"merges", std::move(merges)}};
}

// A language model reads the end of sentence first, and an encoder reads it last.
Json Framing(const std::string& eos, int32_t eos_id, bool first) {
  const Json end = {{"SpecialToken", {{"id", eos}, {"type_id", 0}}}};
  const auto text = [](const char* id) { return Json{{"Sequence", {{"id", id}, {"type_id", 0}}}}; };
  Json special;
  special[eos] = {{"id", eos}, {"ids", {eos_id}}, {"tokens", Json::array({eos})}};
  return {
      {"type", "TemplateProcessing"},
      {"single", first ? Json{end, text("A")} : Json{text("A"), end}},
      {"pair", first ? Json{end, text("A"), end, text("B")} : Json{text("A"), end, text("B"), end}},
      {"special_tokens", special}};
}

}  // namespace

Tokenizer::Tokenizer(const proto::Manifest& manifest) : manifest_(manifest) {
  if (manifest.spm_model().empty() || !model_.ParseFromString(manifest.spm_model())) {
    throw UserError(
        "the model has no vocabulary, and transformers needs one; train on a corpus from "
        "`deeppipe prepare`");
  }
  const Model::Trainer& trainer = model_.trainer_spec();
  if (trainer.model_type() == Model::Trainer::WORD || trainer.treat_whitespace_as_suffix()) {
    throw UserError(
        "Hugging Face's tokenizers cannot follow a SentencePiece model of whole words, or "
        "one with spaces as suffixes; leave --format out");
  }
  const proto::CorpusInfo& corpus = manifest.corpus();
  const int own_pieces = model_.pieces_size();
  while (model_.pieces_size() < corpus.vocab_size()) model_.add_pieces();
  const auto mark = [&](int32_t id, const std::string& name) {
    Model::Piece& piece = *model_.mutable_pieces(id);
    if (id >= own_pieces) piece.set_piece(name);
    piece.set_type(Model::Piece::CONTROL);
  };
  for (int id = own_pieces; id < corpus.vocab_size(); ++id) mark(id, fmt::format("<unused{}>", id));
  mark(corpus.eos_id(), "</s>");
  for (const auto& language : corpus.target_languages()) {
    if (language.has_tag_id()) mark(language.tag_id(), "<2" + language.name() + ">");
  }
}

int32_t Tokenizer::pad_id() const {
  const proto::CorpusInfo& corpus = manifest_.corpus();
  const bool is_tag =
      std::ranges::any_of(corpus.target_languages(), [](auto& one) { return one.tag_id() == 1; });
  return model_.pieces(1).type() == Model::Piece::CONTROL && !is_tag ? 1 : corpus.eos_id();
}

std::string Tokenizer::TokenizerJson() const {
  const proto::CorpusInfo& corpus = manifest_.corpus();
  Json added = Json::array();
  for (int id = 0; id < model_.pieces_size(); ++id) {
    if (!IsSpecial(model_.pieces(id))) continue;
    added.push_back({{"id", id},
                     {"content", Text(id)},
                     {"special", true},
                     {"normalized", false},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false}});
  }
  const bool by_pairs = model_.trainer_spec().model_type() == Model::Trainer::BPE;
  Json model = (by_pairs ? BytePairs : Unigram)(model_, corpus.unk_id());
  model["byte_fallback"] = model_.trainer_spec().byte_fallback();
  Json decoders = {Replace(kSpaceMark, " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}};
  if (!corpus.documents()) {
    decoders.insert(decoders.end(), {Replace(" +", " "), Replace(R"(\A | \z)", "")});
  } else if (model_.normalizer_spec().add_dummy_prefix()) {
    decoders.push_back(Replace(R"(\A )", ""));
  }
  const bool eos_first = manifest_.config().model().encoder_layers() == 0;
  const Json json = {{"version", "1.0"},
                     {"added_tokens", added},
                     {"normalizer", Normalizer(model_.normalizer_spec(), corpus.documents())},
                     {"pre_tokenizer", PreTokenizer(model_)},
                     {"model", std::move(model)},
                     {"post_processor", Framing(Text(corpus.eos_id()), corpus.eos_id(), eos_first)},
                     {"decoder", {{"type", "Sequence"}, {"decoders", decoders}}}};
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string Tokenizer::ConfigJson(int most_tokens) const {
  const proto::CorpusInfo& corpus = manifest_.corpus();
  const proto::ModelConfig& model = manifest_.config().model();
  Json json = {{"tokenizer_class", "PreTrainedTokenizerFast"},
               {"bos_token", Text(corpus.eos_id())},
               {"eos_token", Text(corpus.eos_id())},
               {"unk_token", Text(corpus.unk_id())},
               {"pad_token", Text(pad_id())},
               {"model_max_length", most_tokens},
               {"model_input_names", Json::array({"input_ids", "attention_mask"})},
               {"clean_up_tokenization_spaces", false}};
  if (model.encoder_layers() == 0) json["padding_side"] = "left";
  if (model.decoder_layers() == 0) json["mask_token"] = Text(corpus.unk_id());
  return json.dump(2) + "\n";
}

}  // namespace deeppipe::transformers
