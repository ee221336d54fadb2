#pragma once

#include "formats/convert.h"

namespace bevatron::hugging_face {

/// Fills the empty `folder` with the weights of `source`, as the model that `info` describes.
void write(const Checkpoint& source, const CheckpointInfo& info, const Path& folder,
           const ConvertOptions& options, const Log& log);

}  // namespace bevatron::hugging_face
