// Draws panels of curves or of stacked bars as one SVG picture, for a file or a page.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace deeppipe {

// Measured points are filled, on solid lines. Simulated ones are hollow, on dashed lines.
struct Curve {
  struct Mark {
    double x = 0;
    double y = 0;
    double low = y;  // The ends of its bar.
    double high = y;
  };
  std::string colour;
  bool measured = false;
  std::vector<Mark> marks;
};

enum class Scale : uint8_t {
  kFromZero,
  kFitted,
  kRatios,  // Logarithmic if the values are positive and far apart, and otherwise from zero.
  kValues,  // Logarithmic, with a tick at each value.
};

struct CurvePanel {
  std::string title;
  std::string x_name;
  Scale x_scale = Scale::kValues;
  Scale y_scale = Scale::kFromZero;
  std::vector<Curve> curves;
  std::map<double, std::string> x_notes;  // Under the ticks.
};

struct BarPanel {
  std::string title;
  std::string x_name;
  double most = 0;  // Panels that are to be compared share this.
  std::vector<std::string_view> colours;
  std::map<int, std::vector<double>> bars;  // By x, the parts from the bottom.
};

// Panels and legends fill rows from the top.
class Chart {
 public:
  explicit Chart(std::string_view title) { AddHeading(title); }

  void AddHeading(std::string_view text);
  void AddLegend(std::string_view label, std::string_view colour, bool measured);
  void AddSwatch(std::string_view label, std::string_view colour);
  // A panel with nothing in it is left out.
  void Add(const CurvePanel& panel);
  void Add(const BarPanel& panel);
  void EndRow();
  std::string Svg();

 private:
  // The left edge of room for an entry in a legend.
  double PlaceEntry(std::string_view label);
  void PlacePanel(const std::string& svg);

  std::string svg_;
  double x_ = 0;
  int y_ = 0;  // The top of the open row.
  int row_height_ = 0;
};

// "950", "12.5k" or "3.2M"
std::string Abbreviated(double value);

}  // namespace deeppipe
