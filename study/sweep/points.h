// Reads a study, and lists its points.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "proto/cluster.pb.h"
#include "proto/study.pb.h"

namespace deeppipe {

struct Point {
  proto::Config config;
  int ranks = 1;       // In one pipeline. 0 if the fewest that fit are to be found.
  std::string series;  // What sets it apart in a plot, besides `x`.
  int x = 0;
  std::string key;  // Names its result. It changes with anything that the result depends on.
  std::optional<proto::PointResult> result;
  std::string schedule;  // As the study names it: a schedule's word, or a plan file.

  bool NamesSchedule() const;
  // These go by the result, once there is one.
  int ranks_used() const { return result ? result->ranks() : ranks; }
  proto::Config config_used() const;
  int64_t devices() const {
    return int64_t{ranks_used()} * config_used().pipeline().data_parallel();
  }
};

inline constexpr std::string_view kDevicesAxis = "devices";

struct SweepPoints {
  proto::Sweep sweep;
  std::optional<proto::Cluster> cluster;  // Empty for the machines at hand.
  std::string x_name;                     // "layers", unless the sweep has only one depth.
  std::vector<Point> points;
};

struct StudyPoints {
  proto::Study study;  // With the path of its data resolved.
  std::vector<SweepPoints> sweeps;
};

// Throws UserError.
StudyPoints ReadStudy(const std::filesystem::path& file);

// Sixteen hexadecimal digits.
std::string KeyOf(std::string_view identity);

}  // namespace deeppipe
