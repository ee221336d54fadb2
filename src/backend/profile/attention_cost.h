#pragma once

#include "backend/backend.h"

namespace bevatron {

/// The FLOPs of one of attention's products; under a causal mask, only of the part that is seen.
inline double attention_product_flops(Backend& backend, const Attention& op) {
  const Tensor queries = backend.uploaded_values(op.query_offsets);
  const Tensor keys = backend.uploaded_values(op.key_offsets);
  double pairs = 0;
  for (int64_t s = 0; s + 1 < queries.rows(); ++s) {
    const double rows = *queries.data<int32_t>(s + 1) - *queries.data<int32_t>(s);
    const double cols = *keys.data<int32_t>(s + 1) - *keys.data<int32_t>(s);
    pairs += rows * (op.causal ? cols - rows / 2 : cols);
  }
  return 2 * pairs * static_cast<double>(op.query.cols());
}

}  // namespace bevatron
