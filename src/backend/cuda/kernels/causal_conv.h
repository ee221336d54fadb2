#pragma once

#include "backend/cuda/kernels/strips.h"

namespace bevatron::cuda::kernels {

/// What both passes of a CausalConv read.
struct ConvInputs {
  View x;
  View weight;
  const int32_t* offsets;
  int64_t segments;

  /// The offset at which the token's segment starts; the next is where it ends.
  BEVATRON_ANYWHERE const int32_t* segment_of(int64_t token) const {
    int64_t low = 0;
    for (int64_t high = segments; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      if (offsets[middle] <= token) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return offsets + low;
  }

  /// The weights by which some channels take the token `lag` places back.
  BEVATRON_ANYWHERE Chunk taps(int64_t col, int64_t lag) const {
    return chunk_of([&](int i) {
      return col + i < x.cols ? General::element(weight, col + i, weight.cols - 1 - lag) : 0.0F;
    });
  }
};

/// With `out_grad`, `out` gets the gradient of the sums rather than their activations.
struct Convolve {
  ConvInputs in;
  View out_grad;
  View out;

  Extent extent() const { return out.extent(); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    const int64_t lags = smaller(in.weight.cols, row + 1 - *in.segment_of(row));
    Chunk sum{};
    for (int64_t lag = 0; lag < lags; ++lag) {
      sum = sum + in.taps(col, lag) * Access::load(in.x, row - lag, col);
    }
    const Chunk gate = chunk_of([&](int i) { return sigmoid(sum[i]); });
    const Chunk value = sum * gate;
    if (!out_grad) return Access::store(out, row, col, value);
    Access::store(out, row, col, Access::load(out_grad, row, col) * (gate + value - value * gate));
  }
};

struct ConvolveBackward {
  ConvInputs in;
  View sum_grads;
  View x_grad;

  Extent extent() const { return x_grad.extent(); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    const int64_t lags = smaller(in.weight.cols, in.segment_of(row)[1] - row);
    Chunk sum{};
    for (int64_t lag = 0; lag < lags; ++lag) {
      sum = sum + in.taps(col, lag) * Floats::load(sum_grads, row + lag, col);
    }
    Access::store(x_grad, row, col, sum);
  }
};

struct ConvolveWeightStrips {
  ConvInputs in;
  View sum_grads;
  View strips;  ///< A row has the weight's elements in their order.

  Extent extent() const { return {strips.rows, chunks_in(in.x.cols)}; }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t strip, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    const int64_t width = in.weight.cols;
    for (int64_t lag = 0; lag < width; ++lag) {
      Chunk sum{};
      for_strip(in.x, strip, [&](int64_t row) {
        if (row - lag < *in.segment_of(row)) return;
        sum = sum + Floats::load(sum_grads, row, col) * Access::load(in.x, row - lag, col);
      });
      BEVATRON_UNROLL
      for (int i = 0; i < kChunk; ++i) {
        if (col + i < in.x.cols) *strips.at<float>(strip, (col + i + 1) * width - 1 - lag) = sum[i];
      }
    }
  }
};

}  // namespace bevatron::cuda::kernels
