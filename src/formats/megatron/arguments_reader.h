#pragma once

#include "formats/foreign/importer.h"
#include "formats/megatron/grid.h"
#include "formats/torch/pickle_reader.h"

// From the `args` that Megatron pickles into a checkpoint to our settings.

namespace bevatron::megatron {

/// The tensors that decide what sparse `args`, such as those of a converter, leave open.
struct TensorEvidence {
  std::vector<const FoundTensors*> runs;  ///< Of the first rank, for each run of layers.
  StageGrid grid;                         ///< The ranks that each tensor there is a part of.

  const FoundTensors& first() const { return *runs.front(); }
  /// That of the tensor called `name` within a layer, in the first layer that has one.
  std::optional<Shape> find(std::string_view name) const;
  /// A tensor that no layer has is an error.
  Shape shape(std::string_view name) const;
};

/// A positive integer of a sane size. Without `fallback` it must be there.
int64_t read_size(const PickleFields& args, std::string_view key,
                  std::optional<int64_t> fallback = {});
/// Refuses a run that has set one of `keys` to anything but false or 0.
void refuse_settings(const PickleFields& args, std::initializer_list<const char*> keys);
/// Whether `bevatron convert` wrote them.
bool is_our_export(const PickleFields& args);
/// Whether the model is of the kind from before Megatron Core.
bool is_legacy(const PickleFields& args);

/// Everything but the optimizer's state. `root` is the dict that holds `args` and `iteration`.
CheckpointInfo read_info(const PickleFields& root, const TensorEvidence& tensors,
                         const Path& folder, const Log& log);

}  // namespace bevatron::megatron
