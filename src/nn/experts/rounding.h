#pragma once

#include "nn/experts/dispatch.h"

namespace bevatron {

/// Sorted rows, or with ids a row for each token.
struct ExpertRows {
  Tensor values;
  Tensor ids;
};

/// Rounds the operands of the experts' products to 8 bits, each expert's part by itself.
///
/// The rows that reach an expert come from as many microbatches as the layout joins. So under any
/// recipe their scales are powers of two, with which a value rounds alike in any company unless it
/// underflows.
class ExpertRounding {
 public:
  /// Without `fp8`, nothing is changed.
  ExpertRounding(Backend& backend, const Fp8Scaling* fp8) : backend_(backend), fp8_(fp8) {}

  Tensor matrices(const Tensor& stack, int64_t experts, Summed summed) const;
  ExpertRows rows(Fp8Role role, Summed summed, const ExpertRows& x, const SortedRows& sorted) const;

 private:
  Backend& backend_;
  const Fp8Scaling* fp8_;
};

}  // namespace bevatron
