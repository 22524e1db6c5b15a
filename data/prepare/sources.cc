#include "data/prepare/sources.h"

#include <algorithm>
#include <cctype>
#include <regex>
#include <sstream>
#include <string_view>

#include "runtime/error.h"

namespace deeppipe {
namespace {

constexpr std::string_view kPairField = "{pair}";

bool IsLanguageName(std::string_view name) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !name.empty() && name.size() <= 32 && std::ranges::all_of(name, allowed);
}

Direction ParseDirection(const std::string& item) {
  const size_t dash = item.find('-');
  if (dash == std::string::npos && IsLanguageName(item)) return {.target = item};
  Direction direction{.source = item.substr(0, dash), .target = item.substr(dash + 1)};
  if (!IsLanguageName(direction.source) || !IsLanguageName(direction.target) ||
      direction.source == direction.target) {
    throw UserError(
        "--langs cannot hold \"{}\"; write two different names of letters, digits and "
        "underscores, as in --langs=de-en,pt_BR-en",
        item);
  }
  return direction;
}

std::vector<Direction> ParseLangs(const SourceOptions& options) {
  std::vector<Direction> directions;
  std::istringstream list(options.langs);
  for (std::string item; std::getline(list, item, ',');) {
    const Direction direction = ParseDirection(CleanText(item));
    if (!direction.parallel() && (options.both_directions || item != options.langs)) {
      throw UserError(
          "--langs={} names one language, {}, which goes with no other and has no directions; "
          "for translation write a pair, as in --langs=de-en",
          options.langs, item);
    }
    if (std::ranges::count(directions, direction) > 0 ||
        (options.both_directions && std::ranges::count(directions, direction.Reversed()) > 0)) {
      throw UserError("--langs={} gives {} twice; name each pair once", options.langs, item);
    }
    directions.push_back(direction);
  }
  if (directions.empty()) throw UserError("--langs is empty; write, for example, --langs=de-en");
  return directions;
}

// Empty if there is no such file. A pipe would not last for two passes.
std::filesystem::path PlainOrCompressed(const std::string& name) {
  std::error_code missing;
  for (const std::string& candidate : {name, name + ".gz", name + ".zst", name + ".zstd"}) {
    if (std::filesystem::is_regular_file(candidate, missing)) return candidate;
  }
  return {};
}

std::string WithPair(std::string prefix, const Direction& direction) {
  for (size_t at = 0; (at = prefix.find(kPairField, at)) != std::string::npos;) {
    prefix.replace(at, kPairField.size(), direction.Name());
  }
  return prefix;
}

// One side of a pair may well be JSON, but a language model's text seldom is.
void RefuseRecords(const std::filesystem::path& file) {
  std::string line;
  LineReader(file).Next(line);
  line = CleanText(line);
  // A record, a list of records, or the first line of either when it is laid out over several.
  const std::regex json(R"(^(\[ ?)?\{ ?"[^"]*" ?:|^\[ ?"[^"]*" ?,|^(\[|\{|\[ ?\{)$)");
  if (!std::regex_search(line.substr(0, 200), json)) return;
  throw UserError(
      "{} holds JSON records, where one sentence on each line is needed; take out their text, as "
      "in: jq -r .text",
      file.string());
}

std::optional<PairFiles> FilesAt(const std::string& prefix, const Direction& direction,
                                 bool named_in_reverse) {
  const std::filesystem::path target = PlainOrCompressed(prefix + "." + direction.target);
  if (!direction.parallel()) {
    const std::filesystem::path file = target.empty() ? PlainOrCompressed(prefix) : target;
    if (file.empty()) return std::nullopt;
    RefuseRecords(file);
    return PairFiles{.target = file};
  }
  const std::filesystem::path source = PlainOrCompressed(prefix + "." + direction.source);
  if (!source.empty() && !target.empty()) return PairFiles{.source = source, .target = target};
  for (const std::string& name : {prefix + ".tsv", prefix}) {
    if (const std::filesystem::path table = PlainOrCompressed(name); !table.empty()) {
      return PairFiles{.target = table, .table = Table(table, direction, named_in_reverse)};
    }
  }
  if (source.empty() && target.empty()) return std::nullopt;
  throw UserError(
      "{} is there, but not {}.{}, plain or with .gz or .zst; check the path and --langs",
      (source.empty() ? target : source).string(), prefix,
      source.empty() ? direction.source : direction.target);
}

// A folder stands for the files of `subset` in OPUS-100's layout.
std::string Pattern(const std::string& prefix, std::string_view subset) {
  std::error_code missing;
  std::filesystem::path folder = prefix;
  if (!std::filesystem::is_directory(folder, missing)) return prefix;
  if (std::filesystem::is_directory(folder / "supervised", missing)) folder /= "supervised";
  return folder / "{pair}" / fmt::format("opus.{{pair}}-{}", subset);
}

std::optional<PairFiles> FindFiles(const std::string& prefix, std::string_view subset,
                                   const Direction& direction) {
  for (const std::string& pattern : {prefix, Pattern(prefix, subset)}) {
    if (auto files = FilesAt(WithPair(pattern, direction), direction, false)) return files;
    if (!direction.parallel()) continue;
    if (auto files = FilesAt(WithPair(pattern, direction.Reversed()), direction, true))
      return files;
  }
  return std::nullopt;
}

UserError NoFiles(std::string_view flag, const std::string& prefix, const Direction& direction) {
  if (const std::string pattern = Pattern(prefix, flag == "train" ? "train" : "dev");
      pattern != prefix) {
    return UserError(
        "--{}={} is a folder, and has no {}.{} as OPUS-100 would; give the files' prefix, such as "
        "{}",
        flag, prefix, WithPair(pattern, direction), direction.target,
        (std::filesystem::path(prefix) / flag).string());
  }
  const std::string stem = WithPair(prefix, direction);
  std::string expected = fmt::format("{}.{}", stem, direction.target);
  if (stem.ends_with(".tsv") || stem.ends_with(".txt") || HasCompressedName(stem)) {
    expected = stem;
  } else if (direction.parallel()) {
    expected = fmt::format("{0}.{1} and {2}, or {0}.tsv", stem, direction.source, expected);
  }
  return UserError("there is no {}, plain or with .gz or .zst; check --{} and --langs", expected,
                   flag);
}

// Without a header, a table says nothing of its languages, so two pairs would read the same text.
void CheckTablesDiffer(const PairSource& a, const PairSource& b) {
  const auto same = [&](const PairFiles& x, const PairFiles& y) {
    if (!x.table || !y.table || x.target != y.target) return false;
    const bool reversed = a.direction == b.direction.Reversed() &&
                          x.table->source_column() == y.table->target_column();
    return !reversed && (x.table->header_line() == 0 || y.table->header_line() == 0);
  };
  const bool train = same(a.train, b.train);
  if (!train && !(a.valid && b.valid && same(*a.valid, *b.valid))) return;
  throw UserError(
      "{} cannot hold both {} and {} without a header row that names its languages; add one, put "
      "{{pair}} in its name, or use --both_directions",
      (train ? a.train : *a.valid).Name(), a.direction.Name(), b.direction.Name());
}

}  // namespace

std::vector<PairSource> FindSources(const SourceOptions& options) {
  std::vector<PairSource> sources;
  for (const Direction& direction : ParseLangs(options)) {
    const std::optional<PairFiles> train = FindFiles(options.train, "train", direction);
    if (!train) throw NoFiles("train", options.train, direction);
    PairSource source{.direction = direction, .train = *train};
    if (!options.valid.empty()) source.valid = FindFiles(options.valid, "dev", direction);
    for (const PairSource& earlier : sources) CheckTablesDiffer(earlier, source);
    sources.push_back(source);
  }
  const auto has_valid = [](const PairSource& source) { return source.valid.has_value(); };
  if (!options.valid.empty() && std::ranges::none_of(sources, has_valid)) {
    throw NoFiles("valid", options.valid, sources.front().direction);
  }
  return sources;
}

}  // namespace deeppipe
