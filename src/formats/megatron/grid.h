#pragma once

#include <cstdint>
#include <string>

#include "formats/torch/pickle_reader.h"

namespace bevatron::megatron {

/// The ranks of a pipeline stage, which form two grids at once: one that shares the dense layers,
/// and one in which `expert_tp` neighbours share each of `ep` sets of experts.
struct StageGrid {
  int64_t tp = 1;
  int64_t ep = 1;
  int64_t expert_tp = 1;

  /// So many of the first ranks hold the experts once, and the first `tp` the rest.
  int64_t expert_ranks() const { return ep * expert_tp; }
  int64_t expert_set(int64_t rank) const { return rank / expert_tp % ep; }
  /// Whether the grids differ. Before Megatron 0.20, only `ep` counted for that.
  bool has_two_grids() const { return ep > 1 || expert_tp != tp; }

  /// "mp_rank_01", followed by the stage if `staged`, and by the set if there are several.
  std::string folder_name(int64_t rank, int64_t stage, bool staged) const;
};

/// That of the run which `args` describe.
StageGrid read_grid(const PickleFields& args);

/// Whether the run has an optimizer for its experts alone, as the last of a chain of `links`.
inline bool has_experts_apart(const StageGrid& grid, size_t links) {
  return links > 1 && grid.has_two_grids();
}

}  // namespace bevatron::megatron
