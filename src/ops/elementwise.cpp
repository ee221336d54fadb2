#include "ops/elementwise.h"

#include <cmath>
#include <numbers>

#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

void check_fill_and_copy(Trial& t) {
  for (const Shape shape : kRowShapes) {
    t.run(Fill{t.matrix(shape), 1.5F});
    t.run(Fill{t.dense(DType::i64, shape, 1, 9), 0});
    t.run(FillNormal{t.matrix(shape), RandomKey{7}, 0.02, 1'000'003, 11});
    t.run(Copy{t.matrix(DType::f32, shape), t.matrix(shape)});
    t.run(Copy{t.dense(t.dtype, shape, -9, 9), t.dense(DType::f32, shape, 0, 1)});
  }
}

void check_dropout_add(Trial& t) {
  for (const Shape shape : kRowShapes) {
    t.run(DropoutAdd{t.matrix(shape), t.vector(shape.cols), t.matrix(shape),
                     t.dropout(0.3, shape.rows), t.matrix(shape)});
    const Tensor x = t.matrix(shape);
    t.run(DropoutAdd{.x = x, .dropout = t.dropout(0.9, shape.rows), .out = x});
    t.run(DropoutAdd{.x = t.matrix(shape), .residual = t.matrix(shape), .out = t.matrix(shape)});
    t.run(DropoutAdd{t.matrix(shape), {}, x, t.dropout(0.3, shape.rows), x});
    for (const double rate : {0.0, 0.3}) {
      t.run(DropoutAdd{t.matrix(shape), t.vector(shape.cols), t.matrix(shape),
                       t.dropout(rate, shape.rows), t.matrix(shape), 0.22F, 37});
      t.run(DropoutAdd{.x = t.matrix(shape),
                       .dropout = t.dropout(rate, shape.rows),
                       .out = t.matrix(shape),
                       .out_sum = {t.dense(DType::f32, {shape.cols}, -1, 1), rate > 0}});
    }
  }
}

void check_sum_rows(Trial& t) {
  for (const Shape shape : kRowShapes) {
    for (const bool accumulate : {false, true}) {
      t.run(SumRows{t.matrix(shape), {t.dense(DType::f32, {shape.cols}, -1, 1), accumulate}});
    }
  }
}

}  // namespace

void Fill::reference() const {
  define(out, [&](int64_t, int64_t) { return value; });
}

void FillNormal::reference() const {
  define(out, [&](int64_t r, int64_t c) {
    const auto uniform = [&](int64_t half) {
      return ((random_bits(key.with(first_row + r), 2 * (first_col + c) + half) >> 8) + 1) *
             0x1p-24;
    };
    return deviation * std::sqrt(-2 * std::log(uniform(0))) *
           std::cos(2 * std::numbers::pi * uniform(1));
  });
}

void Copy::reference() const { copy_on_host(from, to); }

void DropoutAdd::reference() const {
  const auto value = [&](int64_t r, int64_t c) {
    const double factor = dropout_factor(dropout, token_stream(dropout, r), first_col + c);
    return element_or(0, residual, r, c) +
           scale * factor * (element(x, r, c) + element_or(0, bias, c));
  };
  sum_into(out_sum, out.rows(), value);
  define(out, value);
}

void SumRows::reference() const {
  sum_into(out, x.rows(), [&](int64_t r, int64_t c) { return element(x, r, c); });
}

Check Fill::check() { return {"fill, copy", check_fill_and_copy}; }

Check DropoutAdd::check() { return {"dropout", check_dropout_add}; }

Check SumRows::check() { return {"sum of rows", check_sum_rows}; }

}  // namespace bevatron
