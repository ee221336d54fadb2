#pragma once

#include <optional>

#include "base/log.h"
#include "checkpoint/checkpoint.h"

namespace bevatron {

struct ConvertOptions {
  CheckpointFormat format = CheckpointFormat::native;
  /// Of the weights: f32, bf16 or f16. By default each keeps the type it is stored in. A native
  /// checkpoint always holds fp32.
  std::optional<DType> dtype;
  int tp = 1;  ///< Megatron only: the layout that will load the result.
  int pp = 1;
  std::optional<TokenizerSpec> tokenizer;      ///< Takes the place of the source's.
  std::optional<ImageFormat> image_format;     ///< So does this.
  std::optional<int64_t> planned_samples;      ///< See TrainingState.
  int64_t max_shard_bytes = int64_t{5} << 30;  ///< Hugging Face only.
  bool overwrite = false;  ///< A checkpoint in the target is replaced, and other files stay.
};

/// Writes `source` to `target` in another format, one tensor at a time at most, with as much of the
/// training state as that format can hold. Without `overwrite`, `target` must be absent or empty,
/// and appears complete or not at all. Options that do not suit the format or the model are a
/// UsageError.
void convert_checkpoint(const Checkpoint& source, const Path& target, const ConvertOptions& options,
                        const Log& log);

}  // namespace bevatron
