#include "ops/matmul.h"

#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

Shape transposed_if(bool transpose, Shape shape) {
  return transpose ? Shape{shape.cols, shape.rows} : shape;
}

struct ProductSize {
  int64_t m, n, k;
};

constexpr ProductSize kProducts[] = {{1, 1, 1},      {2, 301, 259},   {7, 19, 5},    {64, 128, 32},
                                     {101, 83, 777}, {13, 1100, 390}, {1601, 9, 17}, {530, 270, 21},
                                     {3, 45, 800},   {5, 3, 0},       {0, 4, 4}};

void check_matmul(Trial& t) {
  for (const auto [m, n, k] : kProducts) {
    const auto product = [&, m = m, n = n, k = k](bool transpose_a, bool transpose_b, DType out) {
      return Matmul{t.matrix(transposed_if(transpose_a, {m, k})),
                    t.matrix(transposed_if(transpose_b, {k, n})), t.matrix(out, {m, n}),
                    transpose_a, transpose_b};
    };
    Matmul forward = product(false, true, t.dtype);
    forward.bias = t.vector(n);
    forward.addend = t.matrix({m, n});
    t.run(forward);
    t.run(product(false, false, t.dtype));
    Matmul weight_gradient = product(true, false, DType::f32);
    weight_gradient.addend = weight_gradient.out;
    t.run(weight_gradient);
    t.run(product(true, true, t.dtype));
  }
}

}  // namespace

OpCost Matmul::cost() const {
  const char* label = transpose_b ? "matmul, forward" : "matmul, input gradient";
  if (role == ProductRole::input_gradient) label = "matmul, input gradient";
  if (transpose_a || role == ProductRole::weight_gradient) label = "matmul, weight gradient";
  OpCost cost = pass_over(label, out, a, b, addend);
  cost.depth = depth();
  cost.flops = 2 * static_cast<double>(out.count()) * static_cast<double>(depth());
  cost.factors = a.dtype();
  return cost;
}

void Matmul::reference() const {
  const Tensor rows = as_doubles(a, transpose_a);
  const Tensor columns = as_doubles(b, !transpose_b);
  const double scale = element_or(1, a_scale, 0) * element_or(1, b_scale, 0);
  define(out, [&](int64_t r, int64_t c) {
    const auto* row = rows.data<double>(r);
    const auto* column = columns.data<double>(c);
    return sum_over(depth(), [&](int64_t k) { return row[k] * column[k]; }) / scale +
           element_or(0, bias, c) + element_or(0, addend, r, c);
  });
}

Check Matmul::check() { return {"matmul", check_matmul}; }

}  // namespace bevatron
