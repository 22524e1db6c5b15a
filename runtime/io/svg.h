// Writes the pieces of an SVG picture.
#pragma once

#include <string>
#include <string_view>

namespace deeppipe::svg {

inline constexpr int kWidth = 990;

// For the text or an attribute of HTML or SVG.
std::string Escaped(std::string_view text);

// The opening tag, and a white ground.
std::string Open(int height);
std::string Text(double x, double y, std::string_view text, std::string_view attributes = "");
std::string Line(std::string_view points, std::string_view colour, bool dashed = false);

// The next of 1, 2, 5, 10, 20 and so on, which suits an axis' ticks.
double RoundNumberAbove(double value);

}  // namespace deeppipe::svg
