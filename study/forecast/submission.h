// Writes the command that submits a forecast's job to SLURM.
#pragma once

#include <span>
#include <string>

#include "study/forecast/forecast.h"

namespace deeppipe {

// How the user described the job. A path is empty if none was given.
struct JobArguments {
  std::string config;
  std::string data;
  std::string cluster;
  std::span<const std::string> overrides;
};

// For launch/train_srun.sbatch, with the keys of `split` if there is one. The user's words are
// quoted for the shell.
std::string SbatchLine(const ForecastRequest& request, const JobArguments& arguments,
                       const std::optional<Split>& split);

}  // namespace deeppipe
