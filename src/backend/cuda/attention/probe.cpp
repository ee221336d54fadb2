#include "backend/cuda/attention/probe.h"

#include <cmath>
#include <numeric>
#include <vector>

namespace bevatron::cuda {
namespace {

/// Several times what rounding to bf16 explains, and far less than a wrong mask or stride does.
constexpr double kTolerance = 0.03;

/// A pass's operands, with results of its own.
struct Run {
  Run(Backend& backend, Attention inputs) : op(std::move(inputs)) {
    const auto zeros = [&](const Tensor& like) {
      return backend.zeros(like.dtype(), like.shape());
    };
    op.out = zeros(op.query);
    op.log_sum = zeros(op.log_sum);
    grads = {{}, zeros(op.query), zeros(op.key), zeros(op.value)};
  }

  Attention op;
  AttentionGrads grads;
};

class Comparer {
 public:
  explicit Comparer(Backend& backend) : backend_(backend) {}

  double dot(const Tensor& a, const Tensor& b) const { return sum(row_dots(a, b)); }

  /// Row by row, so that one wrong token shows. NaN is close to nothing.
  bool close(const Tensor& found, const Tensor& expected) const {
    const std::vector<float> found_squares = row_dots(found, found);
    const std::vector<float> products = row_dots(found, expected);
    const std::vector<float> squares = row_dots(expected, expected);
    // The inputs have a variance near 1, and a row may be all but zero.
    const double floor = sum(squares) / static_cast<double>(squares.size()) +
                         1e-2 * static_cast<double>(expected.cols());
    for (size_t row = 0; row < squares.size(); ++row) {
      const double distance = double{found_squares[row]} - 2.0 * products[row] + squares[row];
      if (!(distance <= kTolerance * kTolerance * (squares[row] + floor))) return false;
    }
    return true;
  }

 private:
  static double sum(const std::vector<float>& values) {
    return std::accumulate(values.begin(), values.end(), 0.0);
  }

  std::vector<float> row_dots(const Tensor& a, const Tensor& b) const {
    const Tensor dots = backend_.empty(DType::f32, {a.rows()});
    backend_.run(DotRows{a, b, {}, dots});
    const Tensor host = backend_.to_host(dots);
    return {host.values<float>().begin(), host.values<float>().end()};
  }

  Backend& backend_;
};

/// cuDNN's dropout draws other bits than ours, so its results are held to two identities instead.
/// `run` has its own output as the output's gradient.
std::string check_identities(const Comparer& compare, const Run& run) {
  const Attention& op = run.op;
  // The output is linear in the values, if both passes drop the same weights.
  const double out_squares = compare.dot(op.out, op.out);
  if (!(std::abs(compare.dot(run.grads.value, op.value) - out_squares) <=
        kTolerance * out_squares)) {
    return "gradient of the values";
  }
  // Scaling the queries changes the scores as scaling the keys does.
  const double gap = compare.dot(run.grads.query, op.query) - compare.dot(run.grads.key, op.key);
  const double size =
      std::sqrt(compare.dot(run.grads.query, run.grads.query) * compare.dot(op.query, op.query));
  return std::abs(gap) <= kTolerance * (size + out_squares) ? "" : "gradient of the scores";
}

}  // namespace

std::string probe(Backend& backend, const Attention& op, const FusedAttention& fused,
                  ComposedAttention& composed) {
  const auto random = [&](const Tensor& like, std::string_view name, double deviation = 1) {
    Tensor values = backend.empty_like(like);
    backend.run(FillNormal{values, RandomKey{}.with(name), deviation, 0, 0});
    return values;
  };
  // The scores have a variance of 1, whatever their scale.
  const double deviation = 1 / std::sqrt(op.score_scale() * std::sqrt(op.head_size));
  Attention inputs = op;
  inputs.query = random(op.query, "query", deviation);
  inputs.key = random(op.key, "key", deviation);
  if (op.sinks) inputs.sinks = random(op.sinks, "sinks", 3);
  inputs.value = random(op.value, "value");
  Run found(backend, inputs);
  Run expected(backend, inputs);
  const Comparer compare(backend);

  fused.forward(found.op);
  composed.forward(expected.op);
  if (!compare.close(found.op.log_sum, expected.op.log_sum)) return "softmax";
  found.grads.out = expected.grads.out = op.dropout ? found.op.out : random(op.query, "gradient");
  fused.backward(found.op, found.grads);
  if (op.dropout) return check_identities(compare, found);

  composed.backward(expected.op, expected.grads);
  if (!compare.close(found.op.out, expected.op.out)) return "output";
  if (!compare.close(found.grads.query, expected.grads.query)) return "gradient of the queries";
  if (!compare.close(found.grads.key, expected.grads.key)) return "gradient of the keys";
  if (!compare.close(found.grads.value, expected.grads.value)) return "gradient of the values";
  return {};
}

}  // namespace bevatron::cuda
