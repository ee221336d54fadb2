// The matrix product. Each task owns a block of the output. For one slice of the depth at a time it
// packs as many columns of b as fit the second-level cache, and streams rows of a past them.
// The slices depend only on the depth, so every element is summed in one order on any thread count,
// and however many rows come with it.

#include <unistd.h>

#include <array>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/packing.h"

namespace bevatron::cpu {
namespace {

constexpr int64_t kMaxSliceDepth = 384;  // In words, as the next is.
constexpr int64_t kMaxUnslicedDepth = 512;
// A copy of a serves up to so many cachefuls of b's columns.
constexpr int64_t kMaxBlockParts = 4;
constexpr int64_t kMaxBlockRows = 256 * kStripeRows;
// Rows of a that are widened or transposed at a time.
constexpr int64_t kBandRows = 16 * kStripeRows;
// Up to this many rows, packing would cost more than the product.
constexpr int64_t kMaxUnpackedRows = 64;
// Rows that are a multiple of so many bytes apart share a set of the first-level cache. So what is
// fetched ahead lies a little further along than what is being read.
constexpr int64_t kCacheWayBytes = 4096;
constexpr int64_t kFetchingSkew = 1024;
constexpr int64_t kMinTaskMultiplications = int64_t{1} << 18;

int64_t second_level_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t bytes = ::sysconf(_SC_LEVEL2_CACHE_SIZE);  // Slow in a virtual machine.
  if (bytes > 0) return bytes;
#endif
  return int64_t{512} << 10;
}

struct Blocking {
  Division rows;
  Division cols;
  Division depth;
};

Division depth_slices(const Matmul& op, OperandForm form) {
  // Whole cache lines, for a b that is read in place.
  const bool narrow_rows = op.transpose_b && size_of(op.b.dtype()) == 2;
  const int64_t most =
      form.words(op.depth()) <= kMaxUnslicedDepth ? kMaxUnslicedDepth : kMaxSliceDepth;
  return Division::into_at_most(op.depth(), narrow_rows || form.paired() ? 32 : 16,
                                most * form.per_word());
}

/// The columns of b whose slice fits the second-level cache.
int64_t cached_cols(const Division& slices, OperandForm form) {
  constexpr int64_t kWordBytes = sizeof(float);
  return second_level_cache_bytes() * 5 / 8 / (form.words(slices.largest()) * kWordBytes);
}

bool copies_left(const Matmul& op, OperandForm form) {
  return op.transpose_a || (op.a.dtype() != DType::f32 && !form.paired());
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
  const Blocking coarsest = coarsest_blocking(op, team.kernels());
  if (op.out.count() * op.depth() < 2 * kMinTaskMultiplications) return coarsest;

  // Cut further where that evens out the threads' shares by more than it adds in packing. The
  // overheads are in rows and columns: what packing b, and fetching a, cost a block.
  const int64_t threads = team.size();
  const auto cost = [&](const Blocking& blocking) {
    constexpr int64_t kPackingRows = 24;
    const int64_t fetching_cols = op.transpose_a ? 24 : 12;
    return ceil_div(blocking.rows.count * blocking.cols.count, threads) *
           (blocking.rows.largest() + kPackingRows) * (blocking.cols.largest() + fetching_cols);
  };
  Blocking best = coarsest;
  int64_t least_cost = cost(best);
  const int64_t last_rows = std::min(coarsest.rows.units(), coarsest.rows.count + threads - 1);
  for (Blocking trial = coarsest; trial.rows.count <= last_rows; ++trial.rows.count) {
    // As many columns of blocks as take no further round of the threads, or just one.
    const int64_t least_tasks = round_up(trial.rows.count * coarsest.cols.count, threads);
    for (const int64_t tasks : {least_tasks, least_tasks + threads}) {
      trial.cols.count = std::min(tasks / trial.rows.count, coarsest.cols.units());
      if (const int64_t trial_cost = cost(trial); trial_cost < least_cost) {
        best = trial;
        least_cost = trial_cost;
      }
    }
  }
  return best;
}

/// The left operand of a block, for one slice of the depth at a time.
class LeftOperand {
 public:
  /// It holds `rows` rows if they are used more than once, and otherwise only a band of them.
  LeftOperand(Worker& worker, const Matmul& op, OperandForm form, Shape most, bool is_reused)
      : worker_(worker),
        op_(op),
        form_(form),
        pitch_(is_reused ? form.words(most.cols) + kStripePadding : 0),
        bands_(worker.scratch((is_reused ? round_up(most.rows, kStripeRows) : kBandRows) *
                              (form.words(most.cols) + kStripePadding))),
        widened_(worker.scratch_for(op.a, kWidenedRows * kBandRows)) {}

  /// The band [rows, depth] at (row, k) of the operand, which starts `offset` rows into the block.
  Stripes band(int64_t offset, int64_t row, int64_t k, Shape shape) {
    float* band = bands_ + offset * pitch_;
    if (!op_.transpose_a) return Stripes::of(form_.read_along(worker_, op_.a, row, k, shape, band));
    const int64_t stripe_stride = kStripeRows * form_.words(shape.cols) + kStripePadding;
    const int64_t step = kWidenedRows * form_.per_word();
    for (int64_t at = 0; at < shape.cols; at += step) {
      const Shape part{std::min(step, shape.cols - at), shape.rows};
      worker_.kernels.product.pack_stripes(
          form_.read_down(worker_, op_.a, k + at, row, part, widened_), form_.words(part.rows),
          shape.rows, band + form_.words(at) * kStripeRows, stripe_stride);
    }
    return {band, stripe_stride, 1, kStripeRows};
  }

 private:
  Worker& worker_;
  const Matmul& op_;
  OperandForm form_;
  int64_t pitch_;
  float* bands_;
  float* widened_;
};

float scale_of(const Matmul& op) {
  return op.a_scale ? 1 / *op.a_scale.data<float>() / *op.b_scale.data<float>() : 1;
}

void multiply_block(Worker& worker, const Matmul& op, const Division& slices, int64_t first_row,
                    int64_t first_col, Shape block) {
  const OperandForm form(worker.kernels, op.a, op.b);
  const Division parts = Division::into_at_most(block.cols, worker.kernels.product.panel_width,
                                                cached_cols(slices, form));
  PanelBuffer right(worker, {slices.largest(), parts.largest()}, form);
  LeftOperand left(worker, op, form, {block.rows, slices.largest()}, parts.count > 1);
  std::array<Stripes, kMaxBlockRows / kBandRows> bands;
  const float* bias =
      worker.read_vector(op.bias ? op.bias.slice_rows(first_col, block.cols) : op.bias);
  // A narrow output is summed in fp32 scratch, and rounded after the last slice.
  const bool narrow = op.out.dtype() != DType::f32;
  float* sums =
      worker.scratch_for(op.out, slices.count > 1 ? block.count() : kBandRows * parts.largest());

  for (int64_t slice = 0; slice < slices.count; ++slice) {
    const int64_t k = slices.start(slice);
    const int64_t depth = slices.size(slice);
    const bool is_last = slice == slices.count - 1;
    for (int64_t part = 0; part < parts.count; ++part) {
      const int64_t start = parts.start(part);
      const int64_t col = first_col + start;
      const int64_t cols = parts.size(part);
      Product product{.cols = cols,
                      .depth = form.words(depth),
                      .b = op.transpose_b ? right.pack_transposed(op.b, col, k, {cols, depth})
                                          : right.pack(op.b, k, col, {depth, cols}),
                      .out_stride = narrow ? cols : op.out.row_stride(),
                      .bias = slice == 0 && bias != nullptr ? bias + start : nullptr,
                      .scale = scale_of(op),
                      .paired = form.paired(),
                      .narrow_stride = op.out.row_stride()};
      for (int64_t band = 0; band < block.rows; band += kBandRows) {
        const int64_t row = first_row + band;
        product.rows = std::min(kBandRows, block.rows - band);
        if (part == 0) bands[band / kBandRows] = left.band(band, row, k, {product.rows, depth});
        product.a = bands[band / kBandRows];
        product.out = narrow ? sums + (slices.count > 1 ? start * block.rows + band * cols : 0)
                             : op.out.data<float>(row) + col;
        if (slice > 0) {
          product.addend = {product.out, product.out_stride};
        } else if (op.addend) {
          product.addend = worker.read(op.addend, row, col, {product.rows, cols}, product.out);
        }
        if (is_last && op.out.dtype() == DType::bf16)
          product.narrow_out = reinterpret_cast<uint16_t*>(op.out.address(row, col));
        worker.kernels.product.multiply(product);
        if (narrow && is_last && product.narrow_out == nullptr)
          worker.write(product.out, op.out, row, col, {product.rows, cols});
      }
    }
  }
}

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

/// Columns [first, end) of a product with few rows, as in generation: b is read once, in place. The
/// bits are those of multiply_block.
void multiply_unpacked(Worker& worker, const Matmul& op, int64_t first, int64_t end) {
  (is_mirrored(op, worker.kernels) ? multiply_mirrored : multiply_in_place)(worker, op, first, end);
}

/// The columns of one of its tasks. Those that are mirrored each pack a, and so are fewer.
int64_t unpacked_task_cols(const Matmul& op, const Team& team) {
  constexpr int64_t kMirroredCols = 384;
  const int64_t least = ceil_div(4 * Team::kTaskElements, op.depth());
  if (!is_mirrored(op, team.kernels())) return round_up(least, 32);
  const int64_t tasks = round_up(ceil_div(op.out.cols(), kMirroredCols), team.size());
  return round_up(std::max(least / 4, ceil_div(op.out.cols(), tasks)), kStripeRows);
}

/// For a depth of 0: out = bias + addend
void store_without_products(Worker& worker, const Matmul& op) {
  const float* bias = worker.read_vector(op.bias);
  float* widened = worker.scratch_for(op.addend, op.out.cols());
  float* sums = worker.scratch(op.out.cols());
  for (int64_t row = 0; row < op.out.rows(); ++row) {
    std::fill_n(sums, op.out.cols(), 0.0F);
    worker.kernels.row.dropout_add(sums, bias, worker.read_row(op.addend, row, widened), {}, sums,
                                   op.out.cols());
    worker.write_row(sums, op.out, row);
  }
}

bool stays_unpacked(const Matmul& op) {
  return op.out.rows() <= kMaxUnpackedRows && op.transpose_b && !op.transpose_a && !op.a_scale;
}

}  // namespace

void multiply_alone(Worker& worker, const Matmul& op) {
  if (op.depth() == 0) return store_without_products(worker, op);
  if (stays_unpacked(op)) return multiply_unpacked(worker, op, 0, op.out.cols());
  const auto [rows, cols, depth] = coarsest_blocking(op, worker.kernels);
  for (int64_t i = 0; i < rows.count; ++i) {
    for (int64_t j = 0; j < cols.count; ++j) {
      const Shape block{rows.size(i), cols.size(j)};
      worker.reusing_scratch([&, &slices = depth, row = rows.start(i), col = cols.start(j)] {
        multiply_block(worker, op, slices, row, col, block);
      });
    }
  }
}

void CpuBackend::compute(const Matmul& op) {
  const Shape out = op.out.shape();
  require(op.a.shape() ==
                  (op.transpose_a ? Shape{op.depth(), out.rows} : Shape{out.rows, op.depth()}) &&
              op.b.shape() ==
                  (op.transpose_b ? Shape{out.cols, op.depth()} : Shape{op.depth(), out.cols}),
          "matmul: the shapes do not fit");
  if (out.count() == 0) return;
  if (op.depth() == 0) {
    const Tensor none = zeros(DType::f32, out);
    return compute(DropoutAdd{.x = none, .bias = op.bias, .residual = op.addend, .out = op.out});
  }
  if (bf16_units_ && bf16_units_->multiply(team_, op)) return;
  if (stays_unpacked(op)) {
    return team_.for_ranges(out.cols, unpacked_task_cols(op, team_),
                            [&](Worker& worker, int64_t first, int64_t end) {
                              multiply_unpacked(worker, op, first, end);
                            });
  }
  const Blocking blocking = choose_blocking(op, team_);
  team_.for_tasks(blocking.rows.count * blocking.cols.count, [&](Worker& worker, int64_t task) {
    const int64_t i = task / blocking.cols.count;
    const int64_t j = task % blocking.cols.count;
    multiply_block(worker, op, blocking.depth, blocking.rows.start(i), blocking.cols.start(j),
                   {blocking.rows.size(i), blocking.cols.size(j)});
  });
}

}  // namespace bevatron::cpu
