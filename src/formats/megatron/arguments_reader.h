#pragma once

#include "formats/foreign/importer.h"
#include "formats/torch/pickle_reader.h"

// From the `args` that Megatron pickles into a checkpoint to our settings.

namespace bevatron::megatron {

/// The tensors that decide what sparse `args`, such as those of a converter, leave open.
struct TensorEvidence {
  const FoundTensors& first;  ///< Of the first stage and the first TP rank.
  const FoundTensors& last;   ///< Of the last stage.
  int64_t tp = 1;             ///< The number of ranks that each tensor there is a part of.
};

/// A positive integer of a sane size. Without `fallback` it must be there.
int64_t read_size(const PickleFields& args, std::string_view key,
                  std::optional<int64_t> fallback = {});
/// Whether `bevatron convert` wrote them.
bool is_our_export(const PickleFields& args);
/// Whether the model is of the kind from before Megatron Core.
bool is_legacy(const PickleFields& args);

/// Everything but the optimizer's state. `root` is the dict that holds `args` and `iteration`.
CheckpointInfo read_info(const PickleFields& root, const TensorEvidence& tensors,
                         const Path& folder, const Log& log);

}  // namespace bevatron::megatron
