// Reads a study, and lists its points.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "proto/cluster.pb.h"
#include "proto/study.pb.h"

namespace deeppipe {

// One run that trains a point.
struct Trial {
  double lr = 0;
  uint64_t seed = 0;
  std::string key;  // Names its result. It changes with anything that the result depends on.
  std::optional<proto::TrialResult> result;
};

// A model on a layout.
struct Point {
  proto::Config config;
  int ranks = 1;       // In one pipeline. 0 if the fewest that fit are to be found.
  std::string series;  // What sets it apart in a plot, besides `x`.
  int x = 0;
  std::string key;  // As a trial's is.
  std::optional<proto::PointResult> result;
  std::string schedule;  // As the study names it: a schedule's word, or a plan file.
  std::optional<int> run_steps;

  // These are for a sweep that trains.
  std::string inputs;  // Stands for the contents of the files that its trials read.
  double flops_per_token = 0;
  std::optional<size_t> tutor;  // The point of its sweep whose best rate it takes.
  std::vector<Trial> trials;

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

  bool trains() const { return sweep.train() && sweep.measure(); }
  bool simulates() const { return cluster || !trains(); }
  proto::Sweep::Hold hold() const;
};

struct StudyPoints {
  proto::Study study;  // With the path of its data resolved.
  std::vector<SweepPoints> sweeps;
};

// Unless `data` is empty, it takes the place of the file's. Throws UserError.
StudyPoints ReadStudy(const std::filesystem::path& file, const std::string& data);

// Sixteen hexadecimal digits.
std::string KeyOf(std::string_view identity);

}  // namespace deeppipe
