// Works through a study's points, and keeps its folder up to date.
#pragma once

#include <filesystem>
#include <string>

#include "parallel/comm/world.h"

namespace deeppipe {

struct StudyRequest {
  std::filesystem::path config;
  std::filesystem::path out;
  std::string data;  // Empty for the file's.
  // This process takes every `parts`-th point or trial, from number `part`. Parts may run at once.
  int part = 0;
  int parts = 1;
};

// The coordinator runs it alone. Points with a result in `out` are not done again. It goes on past
// a run that fails, and returns how many did. Bad input throws UserError before `out` changes.
int RunStudy(World& world, const StudyRequest& request);

}  // namespace deeppipe
