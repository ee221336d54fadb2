#include "nn/fp8_scaling.h"

#include <cmath>
#include <utility>

#include "tensor/float_formats.h"

namespace bevatron {

int64_t Fp8Scaling::declare(std::string name) {
  names_.push_back(std::move(name));
  return std::ssize(names_) - 1;
}

void Fp8Scaling::allocate() {
  const int64_t products = std::ssize(names_);
  for (Casts& casts : casts_) {
    casts = {backend_.empty(DType::f32, {products}), backend_.empty(DType::f32, {products}),
             backend_.zeros(DType::f32, {products, config_.history_length})};
    backend_.run(Fill{casts.amax, -1});
    backend_.run(Fill{casts.scales, 1});
  }
  forget_weights();
}

Fp8Pass Fp8Scaling::begin_forward(bool training) {
  const Tensor scales = backend_.empty_like(casts_[inputs].scales);
  backend_.run(Copy{casts_[inputs].scales, scales});
  return {scales, training};
}

Operand Fp8Scaling::cast_input(int64_t product, const Tensor& x, const Fp8Pass& pass) {
  return cast(inputs, product, x, pass.input_scales, pass.measure);
}

Operand Fp8Scaling::cast_gradient(int64_t product, const Tensor& grad) {
  return cast(gradients, product, grad, casts_[gradients].scales, true);
}

Operand Fp8Scaling::cast_weight(int64_t product, const Tensor& weight, const Fp8Pass& pass) {
  Operand& kept = cast_weights_[product];
  if (!kept.values) kept = cast(weights, product, weight, casts_[weights].scales, pass.measure);
  return kept;
}

void Fp8Scaling::forget_weights() { cast_weights_.assign(names_.size(), {}); }

std::vector<TensorPiece> Fp8Scaling::pieces() const {
  const Shape shape{std::ssize(casts_), 1 + config_.history_length};
  std::vector<TensorPiece> found;
  for (int64_t product = 0; product < std::ssize(names_); ++product) {
    for (const Role role : {inputs, weights, gradients}) {
      found.push_back(
          {names_[product], shape, role, 0, casts_[role].scales.slice_rows(product, 1)});
      found.push_back(
          {names_[product], shape, role, 1, casts_[role].history.slice_rows(product, 1)});
    }
  }
  return found;
}

DType Fp8Scaling::dtype_of(Role role) const {
  return role == gradients && config_.hybrid ? DType::e5m2 : DType::e4m3;
}

Operand Fp8Scaling::cast(Role role, int64_t product, const Tensor& x, const Tensor& scales,
                         bool measure) {
  Operand operand{backend_.empty(dtype_of(role), x.shape()), scales.slice_rows(product, 1)};
  backend_.run(Quantize{x, operand.scale, operand.values,
                        measure ? casts_[role].amax.slice_rows(product, 1) : Tensor()});
  return operand;
}

void Fp8Scaling::advance(Role role) {
  const Casts& casts = casts_[role];
  for (Communicator* group : {mesh_.tp.get(), mesh_.gradients.get()}) {
    group->all_reduce(casts.amax, Reduction::max, "the fp8 magnitudes").wait();
  }
  const SmallFloat& format = dtype_of(role) == DType::e5m2 ? kE5M2 : kE4M3;
  backend_.run(ScaleUpdate{casts.amax, casts.history, casts.scales,
                           std::ldexp(format.to_float(format.largest), -config_.margin),
                           config_.history_max});
  backend_.run(Fill{casts.amax, -1});
}

}  // namespace bevatron
