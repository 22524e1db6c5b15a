// Knows the common languages by their ISO 639 codes and their English names.
#pragma once

#include <string>
#include <string_view>

namespace deeppipe {

// "de" for "de", "deu", "ger" and "german". It is empty for a name that it does not know.
std::string_view TwoLetterCode(std::string_view lower_case_name);

// A regular expression for all the names of a language, which are in lower case.
std::string AnyNameOf(const std::string& lower_case_name);

}  // namespace deeppipe
