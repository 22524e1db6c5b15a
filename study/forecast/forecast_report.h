// Formats a forecast for `deeppipe plan`, as text or as JSON.
#pragma once

#include <optional>
#include <string>

#include "study/forecast/forecast.h"

namespace deeppipe {

// What slows a step the most.
struct Limit {
  std::string name;
  std::string cure;  // It may be empty.
};
Limit LimitOf(const Forecast& forecast);

// What `plan` has found, beside its forecast.
struct Advice {
  std::optional<Split> faster;
  std::optional<Split> faster_by_replicas;  // Only the JSON has this.
  std::string sbatch;                       // A command that submits the faster job, or else this.
};

std::string ForecastText(const ForecastRequest& request, const Forecast& forecast,
                         const Advice& advice);
std::string ForecastJson(const ForecastRequest& request, const Forecast& forecast,
                         const Advice& advice);

// "1.25 s" or "12.5 ms"
std::string FormatSeconds(double seconds);

}  // namespace deeppipe
