// Checks that a job's corpora suit its model, its checkpoint and its keys. All throw UserError.
#pragma once

#include <string>

#include "engine/input.h"

namespace deeppipe {

// `users` are the keys that the user set.
void CheckSameVocabulary(const proto::ModelConfig& users, const Corpus& corpus,
                         const std::string& data, const StartingPoint& start);
void CheckModelSuits(const proto::ModelConfig& users, const Input& input, const std::string& data);
void CheckWindow(const proto::CorpusInfo& model, int window);

// Where a checkpoint stands in each corpus that it was trained on. Only a mixture has several.
std::vector<proto::DataPlace> DataPlacesOf(const proto::Manifest& manifest);

// For training. Gives each corpus its share. A resume must name all the corpora that the run has
// had, and unless the user gives weights, each keeps its own.
void SettleMixture(const proto::TrainConfig& users, const std::string& data,
                   const StartingPoint& start, Input& input);

}  // namespace deeppipe
