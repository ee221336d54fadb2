#pragma once

// The delta rule on the product kernel, a chunk of tokens at a time. Let Q, K and V have a row for
// each token, S be the state before the chunk, and D[i, j] what the decays leave at token i of what
// token j wrote. `kept` is what they leave of S, and `lasting` is D's last row. Then the tokens
// write
//
//     U = (I + L)^-1 beta (V - kept K S),  with L the part of beta K K^T * D below the diagonal
//     out = kept Q S + (Q K^T * D) U
//     S' = kept[last] S + K^T lasting U
//
// A task takes one segment and one key head, with all the value heads that share it.

#include <vector>

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {

/// One value head's part of a chunk.
struct HeadChunk {
  DeltaGates gates;
  PerToken kept;
  DeltaPairs pairs;
  Tile written;  ///< U

  const float* lasting() const { return pairs.decays + (pairs.tokens - 1) * kDeltaChunk; }
  const float* key_weights() const { return pairs.weights + pairs.tokens * kDeltaChunk; }
};

struct DeltaChunk {
  int64_t first = 0;
  int64_t tokens = 0;
  /// The queries, of length 1 / sqrt(key_size), and below them the keys, of length 1.
  Tile directions;
  std::array<float, 2 * kDeltaChunk> factors;  ///< Which gave them those lengths.
  Tile scores;
  std::vector<HeadChunk> heads;

  Tile keys() const { return directions.from(tokens); }
};

class DeltaTask {
 public:
  DeltaTask(Worker& thread, const DeltaRule& rule, int64_t task);

  /// Scratch that can be transposed, and be either operand of a product.
  Tile tile(Shape shape) const;
  Tile pair_tile(int64_t halves) const {
    return {worker.scratch(halves * kDeltaChunk * kDeltaChunk), kDeltaChunk};
  }
  DeltaChunk make_chunk() const;

  /// Fills in all of the chunk that starts at `token` but what its heads write.
  void prepare(DeltaChunk& chunk, int64_t token) const;
  /// Finds what a head writes. `recalled` is K S.
  void write_values(const DeltaChunk& chunk, int64_t head, Block recalled) const;
  /// Takes a head's state to the chunk's end.
  void advance(const DeltaChunk& chunk, int64_t head, Tile state) const;

  /// Matrix `index` of fp32 `states`, or zeros if they are absent.
  void load_state(const Tensor& states, int64_t index, Tile state) const;
  void store_state(Block state, const Tensor& states, int64_t index) const;
  int64_t mark_index(int64_t token, int64_t head) const {
    return DeltaRule::mark_index(token, first_head + head, op.heads());
  }

  /// A head's columns of the chunk's rows of `tensor`. It is valid until the next call.
  Block read(const Tensor& tensor, const DeltaChunk& chunk, int64_t head, int64_t size) const {
    return worker.read(tensor, chunk.first, head * size, {chunk.tokens, size}, widened_);
  }

  /// out = a b + kept * out, where `kept` 0 leaves `out` unread.
  void multiply(Shape shape, int64_t depth, Stripes a, Tile b, Tile out, float kept = 0) const;
  void scale_rows(Shape shape, const float* factors, Block from, Tile to) const {
    kernels.mix_rows(shape, factors, from, nullptr, {}, to);
  }

  Worker& worker;
  const DeltaKernels& kernels;
  const DeltaRule& op;
  const int64_t segment, key_head, heads, first_head, key_size, value_size;
  const int64_t first, end;  ///< The segment's tokens.

 private:
  void load_directions(DeltaChunk& chunk) const;
  void load_gates(DeltaChunk& chunk, int64_t head) const;

  const float* log_rates_;
  const float* alpha_biases_;
  float* widened_;
  Tile transposed_keys_;
  Tile lasting_values_;
};

}  // namespace bevatron::cpu
