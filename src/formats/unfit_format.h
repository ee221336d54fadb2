#pragma once

#include "base/error.h"

namespace bevatron {

/// The format that --to names cannot hold the model. The text only says why: convert_checkpoint
/// adds the formats that can.
class UnfitFormat : public UsageError {
 public:
  using UsageError::UsageError;
};

}  // namespace bevatron
