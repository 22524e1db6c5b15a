// Formats a forecast for `deeppipe plan`, as text or as JSON.
#pragma once

#include <optional>
#include <string>

#include "study/forecast/forecast.h"

namespace deeppipe {

std::string ForecastText(const ForecastRequest& request, const Forecast& forecast,
                         const std::optional<ReplicaCount>& faster);
std::string ForecastJson(const ForecastRequest& request, const Forecast& forecast,
                         const std::optional<ReplicaCount>& faster);

// "1.25 s" or "310 ms"
std::string FormatSeconds(double seconds);

}  // namespace deeppipe
