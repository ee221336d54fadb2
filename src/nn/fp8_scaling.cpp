#include "nn/fp8_scaling.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "tensor/float_formats.h"

namespace bevatron {
namespace {

constexpr std::string_view kSharedMagnitudes = "the fp8 magnitudes";

float largest_fp8_value(DType dtype) {
  const SmallFloat& format = dtype == DType::e5m2 ? kE5M2 : kE4M3;
  return format.to_float(format.largest);
}

Shape scaled_block(Fp8Recipe recipe, Fp8Role role, Summed summed, Shape whole) {
  if (recipe < Fp8Recipe::blockwise) return whole;
  const int64_t run = recipe == Fp8Recipe::mxfp8 ? 32 : 128;
  if (recipe == Fp8Recipe::blockwise && role == Fp8Role::weight) return {run, run};
  return summed == Summed::along_rows ? Shape{1, run} : Shape{run, 1};
}

/// Whether its transpose has rows that the 8-bit units take. Otherwise the backend pads its own.
bool transposes_evenly(const Tensor& x) { return x.rows() % 16 == 0; }

}  // namespace

bool Fp8Scaling::covers(std::string_view name) const {
  return std::ranges::none_of(wide_prefixes_,
                              [&](const std::string& prefix) { return name.starts_with(prefix); });
}

int64_t Fp8Scaling::declare(std::string name, DividedOperands divided) {
  products_.push_back({std::move(name), divided});
  return std::ssize(products_) - 1;
}

void Fp8Scaling::allocate() {
  forget_weights();
  if (!has_history()) return;
  const int64_t products = std::ssize(products_);
  for (Casts& casts : casts_) {
    casts = {backend_.empty(DType::f32, {products}), backend_.empty(DType::f32, {products}),
             backend_.zeros(DType::f32, {products, config_.history_length})};
    backend_.run(Fill{casts.amax, -1});
    backend_.run(Fill{casts.scales, 1});
  }
}

Fp8Pass Fp8Scaling::begin_forward(bool training) {
  if (!has_history()) return {};
  advance(Fp8Role::input);
  const Tensor scales = backend_.empty_like(casts_of(Fp8Role::input).scales);
  backend_.run(Copy{casts_of(Fp8Role::input).scales, scales});
  return {scales, training};
}

Fp8Pass Fp8Scaling::for_input(int64_t product, const Tensor& own, Fp8Pass pass) {
  if (config_.recipe == Fp8Recipe::tensorwise)
    pass.input_scale = current_scale(Fp8Role::input, own, products_[product].divided.input);
  return pass;
}

Operand Fp8Scaling::cast_input(int64_t product, const Tensor& x, const Fp8Pass& pass,
                               Summed summed) {
  constexpr Fp8Role kRole = Fp8Role::input;
  if (config_.scales_blocks()) return {rounded(kRole, summed, x)};
  const bool transposed = summed == Summed::down_columns && transposes_evenly(x);
  const Forms forms{!transposed, transposed};
  return has_history() ? cast_delayed(kRole, product, x, pass.input_scales, forms, pass.measure)
                       : cast(kRole, x, pass.input_scale, forms);
}

Operand Fp8Scaling::cast_gradient(int64_t product, const Tensor& grad, bool for_weight_too) {
  constexpr Fp8Role kRole = Fp8Role::gradient;
  if (config_.scales_blocks()) return {rounded(kRole, Summed::along_rows, grad)};
  advance(kRole);
  const Forms forms{.transposed = for_weight_too && transposes_evenly(grad)};
  return has_history()
             ? cast_delayed(kRole, product, grad, casts_of(kRole).scales, forms, true)
             : cast(kRole, grad, current_scale(kRole, grad, products_[product].divided.gradient),
                    forms);
}

Operand Fp8Scaling::cast_weight(int64_t product, const Tensor& weight, const Fp8Pass& pass,
                                Summed summed) {
  constexpr Fp8Role kRole = Fp8Role::weight;
  // To keep these would double the memory of the weights.
  if (config_.scales_blocks()) return {rounded(kRole, summed, weight)};
  Operand& kept = cast_weights_[product];
  if (!kept.values) {
    kept = has_history()
               ? cast_delayed(kRole, product, weight, casts_of(kRole).scales, {}, pass.measure)
               : cast(kRole, weight,
                      current_scale(kRole, weight, products_[product].divided.weight), {});
  }
  if (summed == Summed::down_columns && keeps_transposes_ && !kept.transposed &&
      transposes_evenly(weight))
    kept.transposed = cast(kRole, weight, kept.scale, {false, true}).transposed;
  return kept;
}

void Fp8Scaling::round(Fp8Role role, Summed summed, const Tensor& x, const Tensor& out) const {
  if (x.count() == 0) return;
  backend_.run(
      RoundToFp8{x, out, dtype_of(role), scaled_block(config_.recipe, role, summed, x.shape())});
}

Tensor Fp8Scaling::rounded(Fp8Role role, Summed summed, const Tensor& x) const {
  Tensor out = backend_.empty_like(x);
  round(role, summed, x, out);
  return out;
}

void Fp8Scaling::forget_weights() { cast_weights_.assign(products_.size(), {}); }

std::vector<TensorPiece> Fp8Scaling::pieces() const {
  const Shape shape{std::ssize(casts_), 1 + config_.history_length};
  std::vector<TensorPiece> found;
  for (int64_t product = 0; has_history() && product < std::ssize(products_); ++product) {
    const std::string& name = products_[product].name;
    for (int64_t role = 0; role < shape.rows; ++role) {
      found.push_back({name, shape, role, 0, casts_[role].scales.slice_rows(product, 1)});
      found.push_back({name, shape, role, 1, casts_[role].history.slice_rows(product, 1)});
    }
  }
  return found;
}

DType Fp8Scaling::dtype_of(Fp8Role role) const {
  return role == Fp8Role::gradient && config_.hybrid ? DType::e5m2 : DType::e4m3;
}

Tensor Fp8Scaling::current_scale(Fp8Role role, const Tensor& own, bool divided) {
  const Tensor amax = backend_.zeros(DType::f32, {1});
  backend_.run(Quantize{.x = own, .amax = amax});
  if (divided) mesh_.tp->all_reduce(amax, Reduction::max, kSharedMagnitudes).wait();
  if (role != Fp8Role::weight)
    mesh_.context->all_reduce(amax, Reduction::max, kSharedMagnitudes).wait();
  Tensor scale = backend_.empty_like(amax);
  backend_.run(Fill{scale, 1});
  backend_.run(
      ScaleUpdate{amax, backend_.empty_like(amax), scale, largest_fp8_value(dtype_of(role))});
  return scale;
}

Operand Fp8Scaling::cast(Fp8Role role, const Tensor& x, const Tensor& scale, Forms forms,
                         const Tensor& amax) {
  Operand operand{.scale = scale};
  if (forms.plain) operand.values = backend_.empty(dtype_of(role), x.shape());
  if (forms.transposed) operand.transposed = backend_.empty(dtype_of(role), {x.cols(), x.rows()});
  backend_.run(Quantize{x, scale, operand.values, amax, operand.transposed});
  return operand;
}

Operand Fp8Scaling::cast_delayed(Fp8Role role, int64_t product, const Tensor& x,
                                 const Tensor& scales, Forms forms, bool measure) {
  return cast(role, x, scales.slice_rows(product, 1), forms,
              measure ? casts_of(role).amax.slice_rows(product, 1) : Tensor());
}

void Fp8Scaling::end_step() {
  share(Fp8Role::weight);
  for (const Fp8Role role : {Fp8Role::input, Fp8Role::gradient, Fp8Role::weight}) advance(role);
}

void Fp8Scaling::share(Fp8Role role) {
  if (!has_history()) return;
  advance(role);
  Casts& casts = casts_[static_cast<int>(role)];
  mesh_.tp->all_reduce(casts.amax, Reduction::max, kSharedMagnitudes).wait();
  casts.sharing = mesh_.gradients->all_reduce(casts.amax, Reduction::max, kSharedMagnitudes);
}

void Fp8Scaling::advance(Fp8Role role) {
  Casts& casts = casts_[static_cast<int>(role)];
  if (!casts.sharing) return;
  casts.sharing->wait();
  casts.sharing.reset();
  backend_.run(ScaleUpdate{casts.amax, casts.history, casts.scales,
                           std::ldexp(largest_fp8_value(dtype_of(role)), -config_.margin),
                           config_.history_max});
  backend_.run(Fill{casts.amax, -1});
}

}  // namespace bevatron
