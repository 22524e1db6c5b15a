// The tests that every back end must pass. To run them, link the `operation_suite` target and
// define MakeBackendUnderTest.
#pragma once

#include <memory>

#include "runtime/backend.h"

namespace deeppipe {

// Called once for each test. Null skips the test.
std::unique_ptr<Backend> MakeBackendUnderTest();

}  // namespace deeppipe
