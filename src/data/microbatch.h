#pragma once

#include <cstdint>
#include <vector>

#include "data/batch_source.h"

namespace bevatron {

/// Samples packed end to end, in host memory. The per-token lists have one length.
struct Microbatch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;
  std::vector<int32_t> positions;
  std::vector<float> loss_mask;
  /// (sample number << 24) + place in the sample: a token's identity under any layout, which keys
  /// its dropout.
  std::vector<int64_t> token_keys;
  /// Attention segment s is the tokens from segment_offsets[s] up to segment_offsets[s + 1].
  std::vector<int32_t> segment_offsets;
  /// Sample s is the tokens from sample_offsets[s] up to sample_offsets[s + 1]; filling follows.
  std::vector<int32_t> sample_offsets;
  std::vector<Neighbours> neighbours;  ///< Of each sample.
  std::vector<ImageTile> tiles;
  std::vector<Answer> answers;
  std::vector<Microbatch> companion;  ///< At most one, of its samples' companions.
  int64_t samples = 0;                ///< Those that are not empty.
  int64_t real_tokens = 0;            ///< Theirs, without the filling.

  int64_t token_count() const { return static_cast<int64_t>(tokens.size()); }
  /// The sample number in that token's key.
  int64_t sample_of(int64_t token) const;
  /// The sum of the loss mask.
  double loss_weight() const;
};

/// Which samples make a global batch, and which of them are this rank's.
struct BatchRequest {
  int64_t first_sample = 0;
  int64_t global_batch = 1;
  int64_t micro_batch = 1;
  int dp_rank = 0;
  int dp_size = 1;
  /// Longer samples are cut to their start, but for preference records; 0 cuts none.
  int64_t max_length = 0;
  /// Each microbatch is filled up to a multiple of this with masked tokens in a segment of their
  /// own (token 0, label 0, position 0). It is never left empty.
  int64_t token_multiple = 1;

  bool operator==(const BatchRequest&) const = default;
};

/// This rank's microbatches: number k holds the samples from
/// first_sample + (k * dp_size + dp_rank) * micro_batch on.
std::vector<Microbatch> load_microbatches(const BatchSource& source, const BatchRequest& request);

}  // namespace bevatron
