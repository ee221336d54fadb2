// The matrix product. Each task owns a block of the output. For one slice of the depth at a time it
// packs as many columns of b as fit the second-level cache, and streams rows of a past them.
// The slices depend only on the depth, so every element is summed in one order on any thread count,
// and however many rows come with it.

#include <array>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/matmul_blocking.h"
#include "backend/cpu/matmul_few_rows.h"

namespace bevatron::cpu {
namespace {

// Rows of a that are widened or transposed at a time.
constexpr int64_t kBandRows = 16 * kStripeRows;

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

void multiply_block(Worker& worker, const Matmul& op, const Division& slices,
                    const OutputBlock& place) {
  const auto [first_row, first_col, block] = place;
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

/// One slice of the depth as a product of its own. The first has the bias.
Matmul slice_of(const Matmul& op, const Division& slices, int64_t slice, const Tensor& out) {
  const int64_t k = slices.start(slice);
  const int64_t depth = slices.size(slice);
  Matmul part = op;
  part.a = op.transpose_a ? op.a.slice_rows(k, depth) : op.a.slice_cols(k, depth);
  part.b = op.transpose_b ? op.b.slice_cols(k, depth) : op.b.slice_rows(k, depth);
  part.out = out;
  part.addend = {};
  if (slice > 0) part.bias = {};
  return part;
}

/// For an output too small to share out. The slices are added as multiply_block adds them.
void multiply_slices_apart(Team& team, const Matmul& op, const Blocking& blocking) {
  const Shape out = op.out.shape();
  const Division& slices = blocking.depth;
  const Tensor partials(nullptr, team.shared_scratch(slices.count * out.count()), DType::f32,
                        {slices.count * out.rows, out.cols});
  team.for_tasks(slices.count * blocking.blocks(), [&](Worker& worker, int64_t task) {
    const int64_t slice = task / blocking.blocks();
    const Matmul part =
        slice_of(op, slices, slice, partials.slice_rows(slice * out.rows, out.rows));
    multiply_block(worker, part, {part.depth(), 1, 1}, blocking.block(task % blocking.blocks()));
  });
  team.for_rows({out.rows, slices.count * out.cols},
                [&](Worker& worker, int64_t first, int64_t end) {
                  float* widened = worker.scratch_for(op.addend, out.cols);
                  for (int64_t row = first; row < end; ++row) {
                    auto* sums = partials.data<float>(row);
                    if (op.addend)
                      worker.add(worker.read_row(op.addend, row, widened), sums, out.cols);
                    for (int64_t slice = 1; slice < slices.count; ++slice)
                      worker.add(partials.data<float>(slice * out.rows + row), sums, out.cols);
                    worker.write_row(sums, op.out, row);
                  }
                });
}

}  // namespace

void multiply_alone(Worker& worker, const Matmul& op) {
  if (op.depth() == 0) return store_without_products(worker, op);
  if (has_few_rows(op)) return multiply_few_rows(worker, op, 0, op.out.cols());
  const Blocking blocking = coarsest_blocking(op, worker.kernels);
  for (int64_t index = 0; index < blocking.blocks(); ++index)
    worker.reusing_scratch(
        [&] { multiply_block(worker, op, blocking.depth, blocking.block(index)); });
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
  if (has_few_rows(op)) return multiply_few_rows(team_, op);
  const Blocking blocking = choose_blocking(op, team_);
  if (blocking.slices_apart) return multiply_slices_apart(team_, op, blocking);
  team_.for_tasks(blocking.blocks(), [&](Worker& worker, int64_t task) {
    multiply_block(worker, op, blocking.depth, blocking.block(task));
  });
}

}  // namespace bevatron::cpu
