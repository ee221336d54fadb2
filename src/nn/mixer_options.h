#pragma once

#include <cstdint>

namespace bevatron {

/// What attention adds to the denominator of its softmax: nothing, 1, or exp(a sink for each head).
enum class SoftmaxKind { vanilla, off_by_one, learnable };

/// Gated DeltaNet's sizes, with Megatron's defaults.
struct DeltaNetShape {
  int64_t key_heads = 16;
  int64_t value_heads = 32;  ///< A multiple of key_heads.
  int64_t key_size = 128;
  int64_t value_size = 128;
  int64_t conv_width = 4;

  bool operator==(const DeltaNetShape&) const = default;
};

}  // namespace bevatron
