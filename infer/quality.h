// Scores translations by chrF and by BLEU, as sacreBLEU 2 does with its default settings.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace deeppipe {

// Whether the language puts spaces between its words, as BLEU's usual tokeniser needs.
bool SuitsBleu(std::string_view language);

// Sums over a corpus that has one reference for each line. Both scores run from 0 to 100.
class Quality {
 public:
  // Both are clean UTF-8.
  void Add(const std::string& translation, const std::string& reference);

  double Chrf() const;
  double Bleu() const;

  // The n-grams of one length.
  struct Counts {
    int64_t translated = 0;
    int64_t in_reference = 0;
    int64_t matched = 0;
  };

 private:
  std::array<Counts, 6> characters_;
  std::array<Counts, 4> words_;
};

}  // namespace deeppipe
