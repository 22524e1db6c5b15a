#include "data/prepare/language_names.h"

#include <fmt/format.h>

#include <algorithm>

namespace deeppipe {
namespace {

// clang-format off
constexpr std::string_view kLanguages[] = {
    "|af|afr|afrikaans|", "|am|amh|amharic|", "|ar|ara|arabic|", "|az|aze|azerbaijani|",
    "|be|bel|belarusian|", "|bg|bul|bulgarian|", "|bn|ben|bengali|", "|bs|bos|bosnian|",
    "|ca|cat|catalan|", "|cs|ces|cze|czech|", "|cy|cym|wel|welsh|", "|da|dan|danish|",
    "|de|deu|ger|german|deutsch|", "|el|ell|gre|greek|", "|en|eng|english|", "|eo|epo|esperanto|",
    "|es|spa|spanish|", "|et|est|estonian|", "|eu|eus|baq|basque|", "|fa|fas|per|persian|",
    "|fi|fin|finnish|", "|fr|fra|fre|french|", "|ga|gle|irish|", "|gl|glg|galician|",
    "|gu|guj|gujarati|", "|ha|hau|hausa|", "|he|heb|hebrew|", "|hi|hin|hindi|", "|hr|hrv|croatian|",
    "|hu|hun|hungarian|", "|hy|hye|arm|armenian|", "|id|ind|indonesian|", "|ig|ibo|igbo|",
    "|is|isl|ice|icelandic|", "|it|ita|italian|", "|ja|jpn|japanese|", "|ka|kat|geo|georgian|",
    "|kk|kaz|kazakh|", "|km|khm|khmer|", "|kn|kan|kannada|", "|ko|kor|korean|",
    "|lt|lit|lithuanian|", "|lv|lav|latvian|", "|mk|mkd|mac|macedonian|", "|ml|mal|malayalam|",
    "|mn|mon|mongolian|", "|mr|mar|marathi|", "|ms|msa|may|malay|", "|mt|mlt|maltese|",
    "|my|mya|bur|burmese|", "|ne|nep|nepali|", "|nl|nld|dut|dutch|", "|no|nor|norwegian|",
    "|pa|pan|punjabi|", "|pl|pol|polish|", "|ps|pus|pashto|", "|pt|por|portuguese|",
    "|ro|ron|rum|romanian|", "|ru|rus|russian|", "|si|sin|sinhala|", "|sk|slk|slo|slovak|",
    "|sl|slv|slovenian|", "|sq|sqi|alb|albanian|", "|sr|srp|serbian|", "|sv|swe|swedish|",
    "|sw|swa|swahili|", "|ta|tam|tamil|", "|te|tel|telugu|", "|th|tha|thai|", "|tl|tgl|tagalog|",
    "|tr|tur|turkish|", "|uk|ukr|ukrainian|", "|ur|urd|urdu|", "|uz|uzb|uzbek|",
    "|vi|vie|vietnamese|", "|xh|xho|xhosa|", "|yo|yor|yoruba|", "|zh|zho|chi|cmn|chinese|",
    "|zu|zul|zulu|",
};
// clang-format on

// Its names between bars, or nothing.
std::string_view Row(std::string_view name) {
  const std::string wanted = fmt::format("|{}|", name);
  const auto* row = std::ranges::find_if(kLanguages, [&](std::string_view names) {
    return names.find(wanted) != std::string_view::npos;
  });
  return row == std::end(kLanguages) ? "" : row->substr(1, row->size() - 2);
}

}  // namespace

std::string_view TwoLetterCode(std::string_view lower_case_name) {
  return Row(lower_case_name).substr(0, 2);
}

std::string AnyNameOf(const std::string& lower_case_name) {
  const std::string_view row = Row(lower_case_name);
  return fmt::format("({})", row.empty() ? lower_case_name : row);
}

}  // namespace deeppipe
