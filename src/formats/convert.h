#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/log.h"
#include "checkpoint/checkpoint.h"

namespace bevatron {

/// What convert_checkpoint adds to a training state that does not record it. See TrainingState.
struct RunFacts {
  std::optional<int64_t> planned_samples;
  std::optional<DType> precision;
  std::optional<bool> local_layers;
};

struct ConvertOptions {
  CheckpointFormat format = CheckpointFormat::native;
  /// Of the weights: f32, bf16 or f16. By default each keeps the type it is stored in, but beside
  /// Adam's state Megatron gets the run's precision. A native checkpoint always holds fp32.
  std::optional<DType> dtype;
  int tp = 1;  ///< Megatron only: the layout that will load the result.
  int pp = 1;
  int ep = 1;
  std::optional<int64_t> expert_tp;         ///< By default `tp`, or 1 for experts with biases.
  bool grouped_experts = false;             ///< Megatron only: its --moe-grouped-gemm.
  std::optional<bool> local_layers;         ///< Megatron only; by default as the run had them.
  std::optional<int64_t> vocab_multiple;    ///< Megatron only; by default the source's.
  std::optional<TokenizerSpec> tokenizer;   ///< Takes the place of the source's.
  std::optional<ImageFormat> image_format;  ///< So does this.
  RunFacts run;
  int64_t max_shard_bytes = int64_t{5} << 30;  ///< Hugging Face only.
  bool optimizer = true;                       ///< Whether to carry its state.
  bool allow_differences = false;              ///< See settle_differences.
  bool overwrite = false;  ///< A checkpoint in the target is replaced, and other files stay.
  bool q8_0 = false;       ///< GGUF only, in place of `dtype`.
};

/// Whether the format is for running a decoder, and has nothing that only training uses.
constexpr bool holds_only_weights(CheckpointFormat format) {
  return format == CheckpointFormat::hugging_face || format == CheckpointFormat::gguf;
}

/// How another trainer is to load an export. Empty where the files say it all.
struct LoadingAdvice {
  std::string text;
  std::vector<std::string> flags;  ///< The words of its command line, not quoted.
};

/// GGUF is one file: `target` if that ends in .gguf, and otherwise model.gguf in it.
Path gguf_file_for(const Path& target);

/// What `overwrite` would replace in `folder`, starting with the files that make it a checkpoint.
std::vector<Path> checkpoint_entries(const Path& folder);

/// Writes `source` to `target` in another format, one tensor at a time at most, with as much of the
/// training state as that format can hold. Without `overwrite`, `target` must be absent or empty,
/// and appears complete or not at all. Options that do not suit the format or the model are a
/// UsageError. An adapter is merged into its base, for any format but peft's.
LoadingAdvice convert_checkpoint(const Checkpoint& source, const Path& target,
                                 const ConvertOptions& options, const Log& log);

}  // namespace bevatron
