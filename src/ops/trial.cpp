#include "ops/trial.h"

#include "base/numbers.h"
#include "tensor/host.h"

namespace bevatron {
namespace {

constexpr int64_t kAlignment = 16;

template <class Op>
void add_check_of(std::vector<Check>& checks) {
  if constexpr (requires { Op::check(); }) checks.push_back(Op::check());
}

}  // namespace

Tensor Trial::frame(DType type, Shape shape, const std::function<double(int64_t)>& value) {
  const Tensor host = Tensor::on_host(type, {shape.count()});
  for (int64_t i = 0; i < host.rows(); ++i) set_element(host, i, 0, value(i));
  return frames_.emplace_back(runner.upload(host.reshape(shape)));
}

Tensor Trial::random_frame(DType type, Shape shape, double low, double high) {
  const RandomKey key = RandomKey{}.with(frames_.size());
  return frame(type, shape, [&](int64_t i) { return low + (high - low) * random_unit(key, i); });
}

Tensor Trial::matrix(DType type, Shape shape, double range) {
  const int64_t margin = aligned_ ? kAlignment / size_of(type) : 1;
  return random_frame(type, {shape.rows + 2, round_up(margin + shape.cols + 2, margin)}, -range,
                      range)
      .slice_rows(1, shape.rows)
      .slice_cols(margin, shape.cols);
}

Tensor Trial::dense(DType type, Shape shape, double low, double high) {
  const int64_t margin = aligned_ ? kAlignment / size_of(type) : 1;
  return random_frame(type, {margin + shape.rows + 1, shape.cols}, low, high)
      .slice_rows(margin, shape.rows);
}

Tensor Trial::list(DType type, const std::vector<double>& values) {
  return frame(type, {std::ssize(values)}, [&](int64_t i) { return values[i]; });
}

Dropout Trial::dropout(double rate, int64_t tokens) {
  return {rate, RandomKey{}.with("selftest"), dense(DType::i64, {tokens}, 0, 0x1p50)};
}

double last_place(DType dtype) {
  if (dtype == DType::bf16) return 0x1p-7;
  return dtype == DType::f16 ? 0x1p-10 : 0;
}

std::vector<Check> all_checks() {
  std::vector<Check> checks;
#define BEVATRON_ADD_CHECK(Op) add_check_of<Op>(checks);
  BEVATRON_FOR_EACH_OP(BEVATRON_ADD_CHECK)
#undef BEVATRON_ADD_CHECK
  return checks;
}

}  // namespace bevatron
