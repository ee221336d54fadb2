#pragma once

// Flash-style attention: keys and values are taken a block at a time, scores exist only as small
// tiles, and those above the causal diagonal or behind the window are never computed. Where the CPU
// multiplies pairs of bf16, all products do, so weights and their gradients are rounded as a GPU's
// are.

#include <array>

#include "backend/cpu/packing.h"
#include "ops/attention.h"

namespace bevatron::cpu {

inline constexpr int64_t kMaxBlockKeys = 512;

/// The keys of a block, if narrow heads take `most`: its operands must stay in the second-level
/// cache. They are whole panels on any target.
inline int64_t keys_per_block(int64_t most, int64_t head_size) {
  constexpr int64_t kWidestPanel = 64;
  constexpr int64_t kWidestNarrowHead = 128;
  return std::min(most, round_up(ceil_div(most * kWidestNarrowHead, head_size), kWidestPanel));
}
inline int64_t keys_per_backward_block(int64_t head_size) { return keys_per_block(128, head_size); }

/// The queries or keys from `first` to `end`.
struct Span {
  int64_t first;
  int64_t end;

  int64_t size() const { return end - first; }
};

/// One head of one segment. Queries and keys are numbered within the segment.
struct AttentionHead {
  /// The heads of all segments are numbered in turn.
  AttentionHead(const Attention& op, int64_t number);

  /// The keys that any of the queries sees, and the reverse. The latter are whole stripes.
  Span keys_seen_by(Span some_queries) const;
  Span queries_seeing(Span some_keys) const;

  int64_t index, size, col, kv_col, first_query, queries, first_key, keys, key_place;
  /// Query q sees the keys from q + behind to q + ahead, as far as there are any.
  int64_t behind, ahead;
};

/// The scores of a stripe of queries, for the part of a block's keys that they see.
struct BlockStripe : ScoreStripe {
  int64_t skipped;  ///< The block's keys before that part, which are whole panels.
};

/// What both passes of a head do on one thread.
class HeadTask {
 public:
  HeadTask(Worker& thread, const Attention& attention, const AttentionHead& its_head,
           OperandForm operand_form);

  /// Scratch with a stripe's worth of spare rows, whose columns spread over the cache's sets.
  Tile tile(Shape shape) const;
  /// Zeroed sums for so many of the head's rows.
  Tile sums(int64_t rows) const;
  /// Copies the head's part of some rows of a tensor, to be the left operand of its dot products.
  /// The stripe that they end in is filled with zeros.
  void gather_along(const Tensor& source, int64_t row, int64_t col, int64_t rows, Tile to) const;
  /// The same as the right operand of a weighted sum. Floats need no second copy for that.
  void gather_down(const Tensor& source, int64_t row, int64_t col, int64_t rows, Tile to) const;

  /// The block's first key is at the start of `scores`. The result is valid until the next call.
  BlockStripe stripe(int64_t query, Span block, Tile scores);
  /// The dot products of the stripe's rows with its keys, of a block's `columns`.
  void multiply(const BlockStripe& part, Block rows, Panels columns, float* out);
  /// out [rows, size] = or += weights [rows, depth] values [depth, size]. The depth counts
  /// elements.
  void combine(int64_t rows, int64_t depth, Stripes weights, Block values, Tile out, bool adds);
  /// The same for a stripe's own weights and a whole block's values.
  void combine(const BlockStripe& part, Block weights, Block values, Tile out, bool adds);

  Worker& worker;
  const Attention& op;
  const AttentionHead head;
  const OperandForm form;
  UpcomingRows upcoming;

 private:
  int64_t whole_vectors(int64_t count) const { return (count + lanes_ - 1) & -lanes_; }

  int64_t lanes_;
  float scale_;
  Tile paired_weights_;
  std::array<RowDropout, kStripeRows> dropouts_;
};

/// Writes the gradients of whole blocks of the head's keys and values, to `grads` that have columns
/// for each head. Those of the queries that see them, from the first on, are added to `query_grad`,
/// or for a single block written there. `out_dots` has each of the head's outputs times its
/// gradient.
void run_backward(HeadTask& task, const AttentionGrads& grads, const float* out_dots, Span keys,
                  Tile query_grad);

}  // namespace bevatron::cpu
