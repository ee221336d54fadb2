#include "ops/rotary.h"

#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

void check_rotate(Trial& t) {
  constexpr int64_t kTokens = 101;
  for (const int64_t pairs : {1, 9, 32, 40}) {
    for (const int variant : {0, 1, 2, 3}) {
      t.run(Rotation{t.matrix({kTokens, 240}), t.dense(DType::i32, {kTokens}, 0, 50),
                     t.dense(DType::f32, {50, 2 * pairs}, -1, 1), 80, variant / 2 == 1,
                     variant % 2 == 1});
    }
  }
}

}  // namespace

void Rotation::reference() const {
  const Tensor before = as_doubles(x, false);
  const int64_t pairs = table.cols() / 2;
  define(x, [&](int64_t r, int64_t c) {
    const int64_t channel = c % head_size;
    if (channel >= 2 * pairs) return element(before, r, c);
    const int64_t pair = interleaved ? channel / 2 : channel % pairs;
    const int64_t distance = interleaved ? 1 : pairs;
    const bool first = channel / distance % 2 == 0;
    const double cos = element(table, index_at(positions, r), pair);
    const double sin = element(table, index_at(positions, r), pairs + pair);
    return element(before, r, c) * cos + element(before, r, first ? c + distance : c - distance) *
                                             (first == inverse ? sin : -sin);
  });
}

Check Rotation::check() { return {"rotary", check_rotate}; }

}  // namespace bevatron
