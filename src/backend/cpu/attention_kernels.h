#pragma once

#include <limits>

#include "backend/cpu/blocks.h"
#include "backend/cpu/upcoming_rows.h"

// The leaf routines of attention. Their operands lie in scratch, padded so that no loop has a tail.

namespace bevatron::cpu {

/// out = a b, or out += a b. `cols` is whole vectors. Up to the end of the last stripe, spare rows
/// of a may be read and those of out written.
struct PaddedProduct {
  int64_t rows;
  int64_t cols;
  int64_t depth;
  Stripes a;
  Panels b;
  Tile out;
  bool adds;
  bool paired;  ///< As in Product.
};

/// The running maximum and denominator of an online softmax.
struct AttentionState {
  float max = std::numeric_limits<float>::lowest();
  float sum = 0;

  static AttentionState with_sink(double sink) { return {static_cast<float>(sink), 1}; }
};

/// The dot products of up to kStripeRows queries with `width` keys, which are whole vectors.
struct ScoreStripe {
  Tile scores;
  int64_t rows;
  int64_t width;
  /// Row r sees the keys from first_seen + r to end_seen + r, of the first `keys`. It may be none.
  int64_t first_seen;
  int64_t end_seen;
  int64_t keys;
  float scale;
  float soft_cap;              ///< Or 0.
  const RowDropout* dropouts;  ///< One per row, or null.
};

struct AttentionKernels {
  void (*multiply)(const PaddedProduct& product, UpcomingRows& upcoming);
  /// One online step: turns the scores into dropped, unnormalised weights, and shrinks each row of
  /// `sums` as far as the weights of earlier steps have shrunk.
  void (*weights)(const ScoreStripe& stripe, AttentionState* states, Tile sums, int64_t head_size);
  /// Divides each row of `sums` by its denominator, and gives the log of the unshifted one.
  /// Dropout's scale comes in here, so that the greatest weight is 1, which any type holds exactly.
  void (*finish)(const AttentionState* states, float keep_scale, Shape shape, Tile sums,
                 float* log_sums);
  /// Turns the scores into dropped probabilities, and their gradients, which have the same stride,
  /// into those of the dot products. `out_dots` are each row's output times its gradient.
  void (*gradient)(const ScoreStripe& stripe, float* grads, const float* log_sums,
                   const float* out_dots);
  /// These two round to bf16 and pair each value with its neighbour to the right, or below. They
  /// read on to a whole number of pairs of vectors, or of rows.
  void (*pair_along)(Block from, Shape shape, Tile to);
  void (*pair_down)(Block from, Shape shape, Tile to);
};

}  // namespace bevatron::cpu
