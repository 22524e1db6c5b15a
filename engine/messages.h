// Prints lines for the person who runs a job. Only rank 0 prints them, so each appears once.
#pragma once

#include <fmt/format.h>
#include <glog/logging.h>

#include <string>
#include <utility>

#include "parallel/comm/world.h"
#include "runtime/io/console.h"

namespace deeppipe {

template <typename... Args>
void Say(const World& world, fmt::format_string<Args...> format, Args&&... args) {
  if (!world.is_coordinator()) return;
  const std::string line = fmt::format(format, std::forward<Args>(args)...);
  PrintToStderr("{}\n", line);
  LOG(INFO) << line;
}

template <typename... Args>
void Warn(const World& world, fmt::format_string<Args...> format, Args&&... args) {
  Say(world, "deeppipe: warning: {}", fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace deeppipe
