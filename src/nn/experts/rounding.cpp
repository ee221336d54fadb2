#include "nn/experts/rounding.h"

namespace bevatron {

Tensor ExpertRounding::matrices(const Tensor& stack, int64_t experts, Summed summed) const {
  if (fp8_ == nullptr) return stack;
  Tensor out = backend_.empty_like(stack);
  const int64_t each = stack.rows() / experts;
  for (int64_t first = 0; first < stack.rows(); first += each) {
    fp8_->round(Fp8Role::weight, summed, stack.slice_rows(first, each),
                out.slice_rows(first, each));
  }
  return out;
}

ExpertRows ExpertRounding::rows(Fp8Role role, Summed summed, const ExpertRows& x,
                                const SortedRows& sorted) const {
  // Only the weights' gradients are sums over rows.
  if (fp8_ == nullptr || (summed == Summed::down_columns && !fp8_->config().weight_gradient))
    return x;
  if (fp8_->config().scales_blocks() && summed == Summed::along_rows)
    return {fp8_->rounded(role, summed, x.values), x.ids};

  const Tensor out = backend_.empty(x.values.dtype(), {sorted.count(), x.values.cols()});
  if (x.ids) backend_.run(GatherRows{{x.values, x.ids}, out});
  const Tensor& all = x.ids ? out : x.values;
  for (int64_t expert = 0; expert + 1 < std::ssize(*sorted.starts); ++expert) {
    const int64_t first = (*sorted.starts)[expert];
    const int64_t count = sorted.count_of(expert);
    fp8_->round(role, summed, all.slice_rows(first, count), out.slice_rows(first, count));
  }
  return {out};
}

}  // namespace bevatron
