#include <cmath>

#include "ops/delta_net.h"
#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

/// Calls visit(token, channel, sum, taps) for each output, with its sum before the activation.
/// taps(use) calls use(w, source) for each weight of the channel and the token that it multiplies.
template <class Visit>
void for_each_convolved(const Tensor& x, const Tensor& weight, const Tensor& offsets,
                        const Visit& visit) {
  for (int64_t segment = 0; segment + 1 < offsets.rows(); ++segment) {
    const int64_t first = index_at(offsets, segment);
    for (int64_t token = first; token < index_at(offsets, segment + 1); ++token) {
      const auto taps = [&](const auto& use) {
        for (int64_t w = 0; w < weight.cols(); ++w) {
          if (const int64_t source = token - (weight.cols() - 1) + w; source >= first)
            use(w, source);
        }
      };
      for (int64_t c = 0; c < x.cols(); ++c) {
        double sum = 0;
        taps([&](int64_t w, int64_t source) {
          sum += element(weight, c, w) * element(x, source, c);
        });
        visit(token, c, sum, taps);
      }
    }
  }
}

void check_causal_conv(Trial& t) {
  const struct {
    Shape weight;
    std::vector<double> offsets;
  } sizes[] = {{{64, 4}, {0, 1, 3, 3, 130, 200}}, {{1031, 2}, {0, 5}}, {{7, 9}, {0, 4, 300}}};
  for (bool accumulate = false; const auto& size : sizes) {
    const Shape shape{std::lround(size.offsets.back()), size.weight.rows};
    const CausalConv op{t.matrix(shape, 3), t.dense(t.dtype, size.weight, -1, 1),
                        t.list(DType::i32, size.offsets), t.matrix(shape)};
    t.run(op);
    t.run(CausalConvBackward{op.x,
                             op.weight,
                             op.offsets,
                             t.matrix(shape),
                             t.matrix(shape),
                             {t.dense(DType::f32, size.weight, -1, 1), accumulate}});
    t.run(CausalConvBackward{op.x, op.weight, op.offsets, t.matrix(shape), t.matrix(shape), {}});
    accumulate = !accumulate;
  }
}

}  // namespace

void CausalConv::reference() const {
  for_each_convolved(x, weight, offsets, [&](int64_t token, int64_t c, double sum, const auto&) {
    set_element(out, token, c, sum / (1 + std::exp(-sum)));
  });
}

void CausalConvBackward::reference() const {
  const Tensor inputs = Tensor::on_host(DType::f64, x.shape());
  const Tensor weights = Tensor::on_host(DType::f64, weight.shape());
  Fill{inputs, 0}.reference();
  Fill{weights, 0}.reference();
  for_each_convolved(
      x, weight, offsets, [&](int64_t token, int64_t c, double sum, const auto& taps) {
        const double gate = 1 / (1 + std::exp(-sum));
        const double grad = element(out_grad, token, c) * gate * (1 + sum * (1 - gate));
        taps([&](int64_t w, int64_t source) {
          add_to(inputs, source, c, grad * element(weight, c, w));
          add_to(weights, c, w, grad * element(x, source, c));
        });
      });
  copy_on_host(inputs, x_grad);
  if (!weight_grad.sum) return;
  define(weight_grad.sum, [&](int64_t c, int64_t w) {
    return element(weights, c, w) + (weight_grad.accumulate ? element(weight_grad.sum, c, w) : 0);
  });
}

Check CausalConv::check() { return {"causal convolution", check_causal_conv}; }

}  // namespace bevatron
