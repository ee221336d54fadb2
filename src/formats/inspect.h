#pragma once

#include <string>

#include "checkpoint/checkpoint.h"

namespace bevatron {

/// Names the first tensor that the checkpoint's own settings call for and that it lacks.
void expect_complete(const Checkpoint& checkpoint);

/// Reads every tensor and checks every checksum that the format has, in little memory. Throws
/// DamagedCheckpoint, naming the file, at the first fault.
void verify_checkpoint(const Checkpoint& checkpoint);

/// Format, model, tokenizer, training state and sizes, as lines for people.
std::string describe_checkpoint(const Checkpoint& checkpoint);
/// The same and the list of tensors, as one JSON object with no final newline.
std::string describe_checkpoint_as_json(const Checkpoint& checkpoint);

}  // namespace bevatron
