#include "data/prepare/pair_reader.h"

#include <algorithm>
#include <utility>

#include "runtime/error.h"

namespace deeppipe {

std::string PairFiles::Name() const {
  return source.empty() ? target.string() : source.string() + " and " + target.string();
}

PairReader::PairReader(const PairFiles& files, Options options)
    : target_(files.target, {files.table.has_value(), options.max_line_bytes}),
      table_(files.table),
      keeps_empty_(options.keeps_empty) {
  if (files.source.empty()) return;
  source_.emplace(files.source, LineOptions{.max_bytes = options.max_line_bytes});
}

bool PairReader::Next(TextPair& pair) {
  if (table_) return NextRow(pair);
  const bool has_source = source_ && source_->Next(pair.source);
  const bool has_target = target_.Next(pair.target);
  pair.line = target_.lines();
  if (!source_) return has_target;
  if (has_source && !IsBlank(pair.source)) source_lines_ = source_->lines();
  if (has_target && !IsBlank(pair.target)) target_lines_ = target_.lines();
  if (has_source == has_target) return has_target;
  CheckEnd(has_source ? *source_ : target_, has_source ? source_lines_ : target_lines_);
  return false;
}

bool PairReader::NextRow(TextPair& pair) {
  std::string row;
  do {
    if (!target_.Next(row)) return false;
  } while (target_.lines() <= table_->header_line());
  auto [source, target] = table_->Read(row, target_.lines());
  pair = {std::move(source), std::move(target), target_.lines()};
  return true;
}

void PairReader::CheckEnd(LineReader& longer, int64_t& its_lines) {
  for (std::string line; longer.Next(line);) {
    if (!IsBlank(line)) its_lines = longer.lines();
  }
  if (source_lines_ == target_lines_) return;
  const int64_t pairs = std::min(source_->lines(), target_.lines());
  if (keeps_empty_ && its_lines <= pairs) return;
  throw UserError("{} has {} lines but {} has {}; line N of one must translate line N of the other",
                  source_->path().string(), source_lines_, target_.path().string(), target_lines_);
}

}  // namespace deeppipe
