// Decides when a run validates, and remembers what its validations mean for its checkpoints and its
// end.
#pragma once

#include <optional>

#include "train/stopping.h"
#include "train/training_input.h"
#include "train/validation/patience.h"
#include "train/validation/validator.h"

namespace deeppipe {

// The constructor, AfterStep, PayOwed and BeforeFirstStep are collectives.
class Validations {
 public:
  Validations(Engine& engine, const TrainingInput& input, const proto::Progress& progress,
              Stopping& stopping);

  // Both give nothing if no validation is due, or if a stop cut it short. It is then owed.
  std::optional<Validation> AfterStep(int64_t step, bool is_last);
  std::optional<Validation> PayOwed();
  // For the weights that a run starts from. It counts for neither patience nor the best checkpoint.
  std::optional<Validation> BeforeFirstStep();
  bool owed() const { return owed_; }

  // What a checkpoint keeps of a validation.
  proto::Progress Record(const Validation& validation) const;
  // Gives a checkpoint's progress that step's validation, if it had one, and this object's state.
  void Store(const std::optional<Validation>& validation, proto::Progress& progress) const;

  Validator& validator() { return validator_; }
  const Yardstick& yardstick() const { return yardstick_; }
  const Patience& patience() const { return patience_; }

 private:
  int64_t every_;
  Stopping& stopping_;
  Validator validator_;
  Yardstick yardstick_;
  Patience patience_;
  bool owed_;
};

}  // namespace deeppipe
