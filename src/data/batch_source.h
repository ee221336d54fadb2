#pragma once

#include <cstdint>
#include <vector>

#include "data/attachments.h"

namespace bevatron {

/// One row of a batch. The four per-token lists have one length, which is 0 for a place that a
/// short batch leaves unused.
struct Sample {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;
  std::vector<int32_t> positions;
  std::vector<float> loss_mask;
  /// Where attention restarts: the first token of every segment but the first, ascending.
  std::vector<int32_t> segment_starts;
  SampleOrigin origin;
  Neighbours neighbours;
  std::vector<ImageTile> tiles;  ///< In the order of their tokens.
};

/// The samples of one part of the data, in the order of training. Sample n is row n - c of the
/// global batch that starts after c consumed samples, whatever the parallel layout; so a count of
/// consumed samples is all that a resume needs.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  /// Thread-safe.
  virtual Sample sample(int64_t number) const = 0;
  /// How many threads should make the samples of a batch.
  virtual int loading_threads() const { return 1; }
};

}  // namespace bevatron
