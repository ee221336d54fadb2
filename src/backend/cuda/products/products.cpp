#include "backend/cuda/products/products.h"

#include "backend/cuda/kernels/kernel.h"
#include "base/numbers.h"

namespace bevatron::cuda {
namespace {

/// Each check stalls the GPU, and rows of varying length make new shapes without end.
constexpr size_t kMostChecks = 512;
constexpr int64_t kSamples = 64;

bool is_8_bit(const Tensor& tensor) { return size_of(tensor.dtype()) == 1; }

/// Part of a matrix along its rows, or along its columns.
Tensor part_of(const Tensor& matrix, bool of_rows, int64_t first, int64_t count) {
  if (!matrix) return {};
  return of_rows ? matrix.slice_rows(first, count) : matrix.slice_cols(first, count);
}

Matmul some_rows(Matmul op, int64_t first, int64_t count) {
  op.a = part_of(op.a, !op.transpose_a, first, count);
  for (Tensor* matrix : {&op.out, &op.addend}) *matrix = part_of(*matrix, true, first, count);
  return op;
}

Matmul some_columns(Matmul op, int64_t first, int64_t count) {
  op.b = part_of(op.b, op.transpose_b, first, count);
  op.bias = part_of(op.bias, true, first, count);
  for (Tensor* matrix : {&op.out, &op.addend}) *matrix = part_of(*matrix, false, first, count);
  return op;
}

Matmul some_depth(Matmul op, int64_t first, int64_t count) {
  op.a = part_of(op.a, op.transpose_a, first, count);
  op.b = part_of(op.b, !op.transpose_b, first, count);
  return op;
}

/// The fastest kernels need every row to be whole 16-byte pieces, which the logits of 50,257 ids
/// are not. Such a product is cut where that stops being so; this is the length before the cut.
int64_t even_part(const Matmul& op, int64_t length) {
  constexpr int64_t kWorthCutting = 1024;
  const bool gains = length > kWorthCutting && size_of(op.a.dtype()) == 2 &&
                     has_aligned_rows(op.a) && has_aligned_rows(op.b);
  return gains ? length - length % kChunk : length;
}

int64_t even_depth(const Matmul& op) {
  const bool lies_along_rows = !op.transpose_a || op.transpose_b;
  return lies_along_rows ? even_part(op, op.depth()) : op.depth();
}

/// Whether cuBLASLt's table of types has this output, bias and addend for these inputs.
bool fits_one_call(const Matmul& op) {
  const DType out = op.out.dtype();
  const bool natural = is_8_bit(op.a) ? size_of(out) == 2 : out == op.a.dtype();
  if (!op.bias) return natural || out == DType::f32;
  return natural && op.bias.dtype() == out && is_aligned(op.bias.address());
}

std::vector<int64_t> kind_of(const Matmul& op) {
  std::vector<int64_t> kind{op.transpose_a, op.transpose_b, static_cast<bool>(op.bias),
                            static_cast<bool>(op.addend), has_quick_sums(op)};
  for (const Tensor* matrix : {&op.a, &op.b, &op.out}) {
    kind.push_back(static_cast<int64_t>(matrix->dtype()));
  }
  return kind;
}

std::string describe(const Matmul& op) {
  return fmt::format("{} x {} x {} ({}{} by {}{} to {})", op.out.rows(), op.out.cols(), op.depth(),
                     name_of(op.a.dtype()), op.transpose_a ? " transposed" : "",
                     name_of(op.b.dtype()), op.transpose_b ? " transposed" : "",
                     name_of(op.out.dtype()));
}

}  // namespace

void Products::multiply(const Matmul& op) {
  if (op.out.count() == 0) return;
  std::vector<int64_t> kind = kind_of(op);
  kind.insert(kind.end(), {op.out.rows(), op.out.cols(), op.depth()});
  checked(op, std::move(kind), [&] { route(op); });
}

void Products::multiply_of_any_size(const Matmul& op) {
  if (op.out.count() > 0) checked(op, kind_of(op), [&] { route(op); });
}

void Products::multiply_each(int64_t count, const std::function<Matmul(int64_t)>& member) {
  const Matmul first = member(0);
  const Matmul second = member(count > 1 ? 1 : 0);
  const auto step = [&](Tensor Matmul::* operand) {
    return ((second.*operand).address() - (first.*operand).address()) /
           size_of((first.*operand).dtype());
  };
  const Batch batch{count, step(&Matmul::a), step(&Matmul::b), step(&Matmul::out)};
  checked(member(count - 1), kind_of(first), [&] {
    const bool one_call = first.a.dtype() == first.b.dtype() && fits_one_call(first);
    if (one_call && blas_.multiply(first, batch)) return;
    for (int64_t i = 0; i < count; ++i) route(member(i));
  });
}

void Products::route(const Matmul& op) {
  if (op.depth() == 0) return multiply_in_steps(op);
  if (is_8_bit(op.a) && is_8_bit(op.b)) {
    if (try_8_bit_units(op)) return;
    site_.warn_once(site_.gpu.properties().has_fp8_units()
                        ? "some fp8 products run in bf16, which gives the same results more "
                          "slowly: the fp8 units need widths that are multiples of 16"
                        : "this GPU has no fp8 units, so fp8 products run in bf16, which gives "
                          "the same results more slowly");
    Matmul wide = op;
    wide.a = site_.converted(op.a, DType::bf16);
    wide.b = site_.converted(op.b, DType::bf16);
    return multiply_in_steps(wide);
  }
  if (const int64_t even = even_part(op, op.out.cols()); even < op.out.cols()) {
    route(some_columns(op, 0, even));
    return route(some_columns(op, even, op.out.cols() - even));
  }
  if (const int64_t even = even_part(op, op.out.rows()); op.transpose_a && even < op.out.rows()) {
    route(some_rows(op, 0, even));
    return route(some_rows(op, even, op.out.rows() - even));
  }
  const bool one_call = op.a.dtype() == op.b.dtype() && !op.a_scale && fits_one_call(op) &&
                        even_depth(op) == op.depth();
  if (!one_call || !blas_.multiply(op)) multiply_in_steps(op);
}

// The 8-bit kernels need the depth along the rows of both operands, every row on 16 bytes and of
// whole 16-byte pieces, and at most one operand in e5m2.
bool Products::try_8_bit_units(const Matmul& op) {
  const bool turn_a = op.transpose_a;
  const bool turn_b = !op.transpose_b;
  const int64_t depth = round_up(op.depth(), kAccessBytes);
  const auto usable = [&](const Tensor& matrix, bool turned) {
    return turned || (depth == op.depth() && has_aligned_rows(matrix));
  };
  if (!site_.gpu.properties().has_fp8_units() || !fits_one_call(op) ||
      (op.a.dtype() == DType::e5m2 && op.b.dtype() == DType::e5m2) || !usable(op.a, turn_a) ||
      !usable(op.b, turn_b) || op.out.cols() % kAccessBytes != 0 || !has_aligned_rows(op.out) ||
      (op.addend && !has_aligned_rows(op.addend))) {
    return false;
  }
  Matmul arranged{depth_along_rows(op.a, turn_a, depth),
                  depth_along_rows(op.b, turn_b, depth),
                  op.out,
                  false,
                  true,
                  op.bias,
                  op.addend};
  arranged.role = op.role;
  if (op.a_scale) {
    const Tensor inverses = site_.aligned(DType::f32, {2, 1});
    site_.gpu.launch(kernels::InvertScales{
        {array_of<float>(op.a_scale), array_of<float>(op.b_scale)}, inverses});
    arranged.a_scale = inverses.slice_rows(0, 1);
    arranged.b_scale = inverses.slice_rows(1, 1);
  }
  if (blas_.multiply(arranged)) return true;
  require_leave_to_fall_back(op);
  return false;
}

Tensor Products::depth_along_rows(const Tensor& matrix, bool transpose, int64_t depth) {
  if (!transpose) return matrix;
  Tensor turned = site_.backend.empty(matrix.dtype(), {matrix.cols(), depth});
  site_.gpu.launch(kernels::TransposeBytes{matrix, turned});
  return turned;
}

// The sums go to fp32 scratch, and a kernel applies the rest, so the result is still rounded once.
void Products::multiply_in_steps(const Matmul& op) {
  const Tensor sums = site_.aligned(DType::f32, op.out.shape());
  const Matmul plain{op.a, op.b, sums, op.transpose_a, op.transpose_b};
  const int64_t even = even_depth(op);
  if (even == 0) {
    site_.backend.run(Fill{sums, 0});
  } else {
    multiply_plainly(some_depth(plain, 0, even));
  }
  if (even < op.depth()) {
    Matmul rest = some_depth(plain, even, op.depth() - even);
    rest.addend = sums;
    multiply_plainly(rest);
  }
  site_.gpu.launch(
      kernels::DropoutAdd{.x = sums,
                          .bias = as_row(op.bias),
                          .residual = op.addend,
                          .out = op.out,
                          .scales = {array_of<float>(op.a_scale), array_of<float>(op.b_scale)}});
}

void Products::multiply_plainly(const Matmul& op) {
  if (op.a.dtype() == op.b.dtype()) {
    if (blas_.multiply(op)) return;
    if (packing_of({op.a, op.b}) != DType::f32) require_leave_to_fall_back(op);
    site_.warn_once("cuBLASLt has no kernel for some products, which run in fp32 instead");
  }
  Matmul wide = op;
  wide.a = site_.converted(op.a, DType::f32);
  wide.b = site_.converted(op.b, DType::f32);
  if (!blas_.multiply(wide)) fail("cuBLASLt has no kernel for a product of {}", describe(op));
}

void Products::require_leave_to_fall_back(const Matmul& op) const {
  if (!options_.may_fall_back) fail("cuBLASLt has no kernel for a product of {}", describe(op));
}

void Products::checked(const Matmul& op, std::vector<int64_t> kind,
                       const std::function<void()>& queue) {
  if (checked_.size() >= kMostChecks || !checked_.insert(std::move(kind)).second) return queue();
  const Tensor samples = site_.backend.empty(DType::f32, {kSamples, kernels::sample_count});
  kernels::SampleProduct sample{
      op.a,           op.b,
      op.out,         op.transpose_a,
      op.transpose_b, as_row(op.bias),
      op.addend,      {array_of<float>(op.a_scale), array_of<float>(op.b_scale)},
      samples};
  site_.gpu.launch(sample);
  queue();
  sample.afterwards = true;
  site_.gpu.launch(sample);

  const bool is_f16 = op.out.dtype() == DType::f16;
  // Quick sums may lose the 14th bit of the sum so far at every 32 terms.
  const float drift = has_quick_sums(op) ? 0x1p-18F * static_cast<float>(op.depth()) : 0;
  const float share_of_terms = 0x1p-8F + std::min(drift, 0x1p-8F);
  const Tensor values = site_.backend.to_host(samples);
  for (int64_t i = 0; i < kSamples; ++i) {
    const float* row = values.data<float>(i);
    const float expected = row[kernels::sample_expected];
    const float found = row[kernels::sample_found];
    // Far more than rounding explains, since a false alarm would end the run.
    const float margin = (0x1p-7F + drift) * std::abs(expected) +
                         share_of_terms * row[kernels::sample_magnitude] +
                         (is_f16 ? 0x1p-23F : 1e-20F);
    const bool may_overflow = !(std::abs(expected) + margin < (is_f16 ? 65504 : 1e35F));
    if (may_overflow || std::abs(found - expected) <= margin) continue;
    fail(
        "a product of {} is wrong on {}: an element is {}, not {}. Run `bevatron selftest "
        "--device cuda`, and please report it",
        describe(op), site_.gpu.properties().name, found, expected);
  }
}

}  // namespace bevatron::cuda
