#pragma once

#include "formats/convert.h"
#include "formats/hugging_face/config.h"

namespace bevatron::hugging_face {

struct FittedExport {
  ModelConfig config;
  std::optional<ImageFormat> images;
};

/// The model of transformers that computes what `info` describes. Without one, it is a UsageError.
FittedExport fit_export(const Checkpoint& source, const CheckpointInfo& info,
                        const ConvertOptions& options, const Log& log);

/// Fills the empty `folder` with the weights of `source`, as the model that `info` describes.
void write(const Checkpoint& source, const CheckpointInfo& info, const Path& folder,
           const ConvertOptions& options, const Log& log);

}  // namespace bevatron::hugging_face
