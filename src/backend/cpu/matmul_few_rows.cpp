#include "backend/cpu/matmul_few_rows.h"

#include "backend/cpu/matmul_blocking.h"

namespace bevatron::cpu {
namespace {

// Up to this many rows, packing would cost more than the product.
constexpr int64_t kMaxUnpackedRows = 64;
// Rows that are a multiple of so many bytes apart share a set of the first-level cache. So what is
// fetched ahead lies a little further along than what is being read.
constexpr int64_t kCacheWayBytes = 4096;
constexpr int64_t kFetchingSkew = 1024;

/// For rows that would leave most of a vector empty.
void multiply_in_place(Worker& worker, const Matmul& op, int64_t first, int64_t end) {
  const OperandForm form(worker.kernels, op.a, op.b);
  const Division slices = depth_slices(op, form);
  const Shape block{op.out.rows(), end - first};
  // Two vectors of columns hide each other's latency, unless their rows crowd one set.
  const bool crowded =
      op.b.dtype() == DType::f32 && op.b.row_stride() * size_of(DType::f32) % kCacheWayBytes == 0;
  const int64_t step = (crowded ? 1 : 2) * worker.kernels.product.lanes;
  const Block a =
      form.read_along(worker, op.a, 0, 0, op.a.shape(), worker.scratch_for(op.a, op.a.count()));
  float* widened = worker.scratch_for(op.b, step * slices.largest());
  const float* bias = worker.read_vector(op.bias ? op.bias.slice_rows(first, block.cols) : op.bias);
  const bool narrow = op.out.dtype() != DType::f32;
  const Tile sums = narrow ? Tile{worker.scratch(block.count()), block.cols}
                           : Tile{op.out.data<float>() + first, op.out.row_stride()};
  const Block addend = op.addend ? worker.read(op.addend, 0, first, block, sums.data) : Block();

  for (int64_t col = 0; col < block.cols; col += step) {
    Product product{.rows = block.rows,
                    .cols = std::min(step, block.cols - col),
                    .out = sums.data + col,
                    .out_stride = sums.stride,
                    .addend = {op.addend ? addend.data + col : nullptr, addend.stride},
                    .bias = bias != nullptr ? bias + col : nullptr,
                    .paired = form.paired()};
    for (int64_t slice = 0, k = 0; slice < slices.count; ++slice, k += product.depth) {
      product.depth = slices.start(slice + 1) - k;
      product.a = Stripes::of({a.data + form.words(k), a.stride});
      UnpackedRows b =
          unpacked_rows(worker, op.b, first + col, k, {product.cols, product.depth}, widened);
      b.lookahead = op.b.address(first + col + step, k) - b.data + kFetchingSkew;
      worker.kernels.product.multiply_in_place(product, b);
      product.addend = {product.out, product.out_stride};
      product.bias = nullptr;
    }
  }
  if (narrow) worker.write(sums.data, op.out, 0, first, block);
}

/// For more: a is packed in place of b, and each vector holds a column of the result.
void multiply_mirrored(Worker& worker, const Matmul& op, int64_t first, int64_t end) {
  const OperandForm form(worker.kernels, op.a, op.b);
  const Division slices = depth_slices(op, form);
  const Shape block{op.out.rows(), end - first};
  const Panels a =
      PanelBuffer(worker, {op.depth(), block.rows}, form).pack_transposed(op.a, 0, 0, op.a.shape());
  float* widened = worker.scratch_for(op.b, kStripeRows * slices.largest());
  const float* bias = worker.read_vector(op.bias ? op.bias.slice_rows(first, block.cols) : op.bias);
  const int64_t stride = round_up(block.rows, worker.kernels.product.lanes);
  const Tile sums{worker.scratch(block.cols * stride), stride};
  float* row = worker.scratch(block.cols);
  for (int64_t r = 0; op.addend && r < block.rows; ++r) {
    const float* addend = worker.read(op.addend, r, first, {1, block.cols}, row).data;
    for (int64_t col = 0; col < block.cols; ++col) sums.row(col)[r] = addend[col];
  }

  const int64_t element = size_of(op.b.dtype());
  MirroredProduct product{.cols = block.rows,
                          .paired = form.paired(),
                          .upcoming_stride = op.b.row_stride() * element,
                          .upcoming_step = 16 * form.per_word() * element};
  for (int64_t col = 0; col < block.cols; col += kStripeRows) {
    product.rows = std::min(kStripeRows, block.cols - col);
    product.out = sums.from(col);
    for (int64_t slice = 0, k = 0; slice < slices.count; ++slice) {
      const int64_t depth = slices.start(slice + 1) - k;
      product.depth = form.words(depth);
      product.a = form.read_along(worker, op.b, first + col, k, {product.rows, depth}, widened);
      product.b = skip_depth(worker.kernels, a, form.words(k));
      product.adds = slice > 0 || op.addend;
      product.bias = slice == 0 && bias != nullptr ? bias + col : nullptr;
      product.upcoming = op.b.address(first + col + 2 * kStripeRows, k) + kFetchingSkew;
      worker.kernels.product.multiply_mirrored(product);
      k += depth;
    }
  }
  for (int64_t r = 0; r < block.rows; ++r) {
    for (int64_t col = 0; col < block.cols; ++col) row[col] = sums.row(col)[r];
    worker.write(row, op.out, r, first, block.cols);
  }
}

bool is_mirrored(const Matmul& op, const Kernels& kernels) {
  return 2 * op.out.rows() > kernels.product.lanes;
}

/// The columns of one task. Those that are mirrored each pack a, and so are fewer.
int64_t unpacked_task_cols(const Matmul& op, const Team& team) {
  constexpr int64_t kMirroredCols = 384;
  const int64_t least = ceil_div(4 * Team::kTaskElements, op.depth());
  if (!is_mirrored(op, team.kernels())) return round_up(least, 32);
  const int64_t tasks = round_up(ceil_div(op.out.cols(), kMirroredCols), team.size());
  return round_up(std::max(least / 4, ceil_div(op.out.cols(), tasks)), kStripeRows);
}

}  // namespace

bool has_few_rows(const Matmul& op) {
  return op.out.rows() <= kMaxUnpackedRows && op.transpose_b && !op.transpose_a && !op.a_scale;
}

void multiply_few_rows(Worker& worker, const Matmul& op, int64_t first, int64_t end) {
  (is_mirrored(op, worker.kernels) ? multiply_mirrored : multiply_in_place)(worker, op, first, end);
}

void multiply_few_rows(Team& team, const Matmul& op) {
  team.for_ranges(op.out.cols(), unpacked_task_cols(op, team),
                  [&](Worker& worker, int64_t first, int64_t end) {
                    multiply_few_rows(worker, op, first, end);
                  });
}

}  // namespace bevatron::cpu
