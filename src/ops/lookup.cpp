#include "ops/lookup.h"

#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

void check_lookup(Trial& t) {
  for (const Shape shape : kRowShapes) {
    const Tensor ids = t.dense(DType::i32, {shape.rows}, 0, 30);
    const RowLookup lookup{t.matrix({17, shape.cols}), ids, 5};
    t.run(GatherRows{lookup, t.matrix(shape)});
    t.run(ScatterAddRows{t.matrix(shape), {t.matrix(DType::f32, {17, shape.cols}), ids, 5}});
  }
}

void check_mixing(Trial& t) {
  for (const Shape shape : kRowShapes) {
    const Tensor rows = t.matrix({17, shape.cols});
    const Tensor places = t.dense(DType::i32, {shape.rows, 3}, -2, 17);
    t.run(MixRows{rows, places, {}, t.matrix(shape)});
    t.run(MixRows{rows, places, t.dense(DType::f32, places.shape(), -1, 1), t.matrix(shape)});
    t.run(MixRows{t.matrix(shape), {}, t.dense(DType::f32, {shape.rows}, -1, 1), t.matrix(shape)});
  }
}

}  // namespace

void GatherRows::reference() const {
  define(out, [&](int64_t token, int64_t c) {
    const int64_t row = index_at(lookup.ids, token) - lookup.first_id;
    return row >= 0 && row < lookup.table.rows() ? element(lookup.table, row, c) : 0;
  });
}

void ScatterAddRows::reference() const {
  for (int64_t token = 0; token < rows.rows(); ++token) {
    const int64_t row = index_at(lookup.ids, token) - lookup.first_id;
    if (row < 0 || row >= lookup.table.rows()) continue;
    for (int64_t c = 0; c < rows.cols(); ++c) add_to(lookup.table, row, c, element(rows, token, c));
  }
}

void MixRows::reference() const {
  define(out, [&](int64_t token, int64_t c) {
    return sum_over(terms(), [&](int64_t i) {
      const int64_t row = places ? places.data<int32_t>(token)[i] : token;
      return row < 0 ? 0 : element_or(1, weights, token, i) * element(rows, row, c);
    });
  });
}

Check GatherRows::check() { return {"embedding", check_lookup}; }

Check MixRows::check() { return {"mix rows", check_mixing}; }

}  // namespace bevatron
