#include "backend/cpu/matmul_blocking.h"

#include <unistd.h>

namespace bevatron::cpu {
namespace {

constexpr int64_t kMaxSliceDepth = 384;  // In words, as the next is.
constexpr int64_t kMaxUnslicedDepth = 512;
// A copy of a serves up to so many cachefuls of b's columns.
constexpr int64_t kMaxBlockParts = 4;
constexpr int64_t kMinTaskMultiplications = int64_t{1} << 18;
constexpr int64_t kMaxPartialsPerThread = int64_t{1} << 18;

int64_t second_level_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t bytes = ::sysconf(_SC_LEVEL2_CACHE_SIZE);  // Slow in a virtual machine.
  if (bytes > 0) return bytes;
#endif
  return int64_t{512} << 10;
}

bool copies_left(const Matmul& op, OperandForm form) {
  return op.transpose_a || (op.a.dtype() != DType::f32 && !form.paired());
}

/// The time that the threads take, in multiplications. Each overhead is given as the rows, columns
/// or depth that would take as long.
int64_t cost_of(const Matmul& op, const Blocking& blocking, int64_t threads) {
  constexpr int64_t kPackingRows = 24;
  constexpr int64_t kAddingDepth = 48;
  // Rows of activations are in the cache of the core that wrote them, and dear to any other.
  const int64_t fetching_cols = op.transpose_a ? 24 : 48;
  const int64_t area =
      (blocking.rows.largest() + kPackingRows) * (blocking.cols.largest() + fetching_cols);
  if (!blocking.slices_apart) return ceil_div(blocking.blocks(), threads) * area * op.depth();
  return ceil_div(blocking.blocks() * blocking.depth.count, threads) * area *
         (blocking.depth.largest() + kAddingDepth);
}

/// The cheapest way to cut the rows and columns of `start` further.
Blocking refine(const Matmul& op, const Blocking& start, int64_t threads) {
  const int64_t layers = start.slices_apart ? start.depth.count : 1;
  Blocking best = start;
  int64_t least_cost = cost_of(op, best, threads);
  const int64_t last_rows = std::min(start.rows.units(), start.rows.count + 2 * threads / layers);
  for (Blocking trial = start; trial.rows.count <= last_rows; ++trial.rows.count) {
    // As many columns of blocks as take no further round of the threads, or just one.
    const int64_t per_col = trial.rows.count * layers;
    const int64_t least_tasks = round_up(per_col * start.cols.count, threads);
    for (const int64_t tasks : {least_tasks, least_tasks + threads}) {
      trial.cols.count = std::min(tasks / per_col, start.cols.units());
      if (const int64_t cost = cost_of(op, trial, threads); cost < least_cost) {
        best = trial;
        least_cost = cost;
      }
    }
  }
  return best;
}

}  // namespace

Division depth_slices(const Matmul& op, OperandForm form) {
  // Whole cache lines, for a b that is read in place.
  const bool narrow_rows = op.transpose_b && size_of(op.b.dtype()) == 2;
  const int64_t most =
      form.words(op.depth()) <= kMaxUnslicedDepth ? kMaxUnslicedDepth : kMaxSliceDepth;
  return Division::into_at_most(op.depth(), narrow_rows || form.paired() ? 32 : 16,
                                most * form.per_word());
}

int64_t cached_cols(const Division& slices, OperandForm form) {
  constexpr int64_t kWordBytes = sizeof(float);
  return second_level_cache_bytes() * 5 / 8 / (form.words(slices.largest()) * kWordBytes);
}

Blocking coarsest_blocking(const Matmul& op, const Kernels& kernels) {
  const OperandForm form(kernels, op.a, op.b);
  const Division depth = depth_slices(op, form);
  const int64_t width = kernels.product.panel_width;
  const int64_t cached = std::max(cached_cols(depth, form) / width, int64_t{1}) * width;
  return {Division::into_at_most(op.out.rows(), kStripeRows, kMaxBlockRows),
          Division::into_at_most(op.out.cols(), width,
                                 copies_left(op, form) ? kMaxBlockParts * cached : cached),
          depth};
}

Blocking choose_blocking(const Matmul& op, const Team& team) {
  Blocking start = coarsest_blocking(op, team.kernels());
  const int64_t threads = team.size();
  if (threads == 1 || op.out.count() * op.depth() < 2 * kMinTaskMultiplications) return start;
  const Blocking whole = refine(op, start, threads);
  if (start.depth.count == 1 ||
      start.depth.count * op.out.count() > threads * kMaxPartialsPerThread)
    return whole;
  start.slices_apart = true;
  const Blocking apart = refine(op, start, threads);
  return cost_of(op, apart, threads) < cost_of(op, whole, threads) ? apart : whole;
}

}  // namespace bevatron::cpu
