// Finds out how a model of transformers starts and ends a text, and how much of one it sees.
#pragma once

#include "proto/checkpoint.pb.h"

namespace deeppipe::transformers {

// Sets the manifest's start of text, its ends and its windows, from the files that it has kept.
// Each is read where transformers 5 reads it. Returns the id that ends a document. Throws
// UserError.
int32_t ReadTextSettings(proto::Manifest& manifest);

}  // namespace deeppipe::transformers
