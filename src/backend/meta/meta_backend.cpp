#include "backend/meta/meta_backend.h"

#include <algorithm>
#include <cstring>

#include "backend/profile/attention_cost.h"
#include "tensor/host.h"

namespace bevatron {
namespace {

/// As on a GPU, where what a region leaves unused is lost to others.
constexpr int64_t kRegionBytes = int64_t{1} << 30;

/// No process can map this address, so a stray access stops the program at once.
std::shared_ptr<std::byte> unmapped_region(int64_t) {
  constexpr uintptr_t kNowhere = uintptr_t{1} << 55;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it is never dereferenced.
  return {std::shared_ptr<void>(), reinterpret_cast<std::byte*>(kNowhere)};
}

Tensor host_zeros(DType dtype, Shape shape) {
  Tensor tensor = Tensor::on_host(dtype, shape);
  std::memset(tensor.address(), 0, tensor.byte_count());
  return tensor;
}

}  // namespace

MetaBackend::MetaBackend(const DeviceRates& rates)
    : rates_(rates), arena_(unmapped_region, kRegionBytes) {}

Tensor MetaBackend::empty(DType dtype, Shape shape) {
  Tensor counted = arena_.allocate(dtype, shape);
  if (!has_memory(dtype)) return counted;
  const auto both =
      std::make_shared<std::pair<Tensor, Tensor>>(std::move(counted), host_zeros(dtype, shape));
  return {both, both->second.address(), dtype, shape};
}

Tensor MetaBackend::upload(const Tensor& host) {
  Tensor tensor = empty_like(host);
  if (!has_memory(host.dtype())) return tensor;
  if (host.contiguous()) {
    std::ranges::copy(host.bytes(), tensor.address());
  } else {
    copy_on_host(host, tensor);
  }
  return tensor;
}

Tensor MetaBackend::to_host(const Tensor& tensor) {
  return has_memory(tensor.dtype()) ? tensor : host_zeros(tensor.dtype(), tensor.shape());
}

double MetaBackend::product_rate(DType operands) const {
  if (size_of(operands) == 1) return rates_.fp8_flops;
  return size_of(operands) == 2 ? rates_.half_flops : rates_.fp32_flops;
}

template <class... Tensors>
void MetaBackend::add_product(double flops, double rate, const Tensors&... operands) {
  const double bytes = (static_cast<double>(operands.byte_count()) + ...);
  work_.flops += flops;
  work_.seconds += std::max(flops / rate, bytes / rates_.bytes) + rates_.op_seconds;
}

template <class... Tensors>
void MetaBackend::add_pass(const Tensors&... operands) {
  add_product(0, 1, operands...);
}

void MetaBackend::matmul(const Matmul& op) {
  add_product(2 * static_cast<double>(op.out.count()) * static_cast<double>(op.depth()),
              product_rate(op.a.dtype()), op.a, op.b, op.addend, op.out);
}

void MetaBackend::attention(const Attention& op) {
  add_product(2 * attention_product_flops(*this, op),
              rates_.attention_share * product_rate(op.query.dtype()), op.query, op.key, op.value,
              op.out);
}

void MetaBackend::attention_backward(const Attention& op, const AttentionGrads& grads) {
  // Where heads share keys, each has fp32 gradients of its own for keys and values while the op
  // runs.
  if (op.groups() < op.heads()) empty(DType::f32, {op.key.rows(), 2 * op.query.cols()});
  add_product(4 * attention_product_flops(*this, op),
              rates_.attention_share * product_rate(op.query.dtype()), op.query, op.key, op.value,
              op.out, grads.out, grads.query, grads.key, grads.value);
}

void MetaBackend::fill(const Tensor& out, float) { add_pass(out); }

void MetaBackend::fill_normal(const Tensor& out, RandomKey, double, int64_t, int64_t) {
  add_pass(out);
}

void MetaBackend::copy(const Tensor& from, const Tensor& to) { add_pass(from, to); }

void MetaBackend::dropout_add(const DropoutAdd& op) { add_pass(op.x, op.residual, op.out); }

void MetaBackend::activation(Activation, const Tensor& x, const Tensor& out) { add_pass(x, out); }

void MetaBackend::activation_backward(Activation, const Tensor& x, const Tensor& out_grad,
                                      const Tensor& x_grad) {
  add_pass(x, out_grad, x_grad);
}

void MetaBackend::sum_rows(const Tensor& x, const GradientSink&) { add_pass(x); }

void MetaBackend::norm(const NormOptions&, const Tensor& x, const Tensor&, const Tensor&,
                       const Tensor& out) {
  add_pass(x, out);
}

void MetaBackend::norm_backward(const NormBackward& op) {
  add_pass(op.x, op.out_grad, op.addend, op.x_grad);
}

void MetaBackend::dot_rows(const Tensor& a, const Tensor& b, const Tensor&, const Tensor&) {
  add_pass(a, b);
}

void MetaBackend::scale_channels(const ChannelScale& op) { add_pass(op.x, op.addend, op.out); }

void MetaBackend::scale_channels_backward(const ChannelScaleBackward& op) {
  add_pass(op.x, op.out_grad, op.x_grad);
}

void MetaBackend::rotate(const Rotation& op) { add_pass(op.x, op.x); }

void MetaBackend::gather_rows(const RowLookup&, const Tensor& out) { add_pass(out, out); }

void MetaBackend::scatter_add_rows(const Tensor& rows, const RowLookup&) {
  add_pass(rows, rows, rows);
}

void MetaBackend::softmax_stats(const LogitShard& shard, const Tensor&) { add_pass(shard.logits); }

void MetaBackend::cross_entropy(const CrossEntropy& op) {
  const Tensor& touched = op.gradient ? op.shard.logits : op.stats;
  add_pass(touched, touched);
}

void MetaBackend::sum_squares(const Tensor& x, const Tensor&) { add_pass(x); }

void MetaBackend::count_zeros(const Tensor& x, const Tensor&) { add_pass(x); }

void MetaBackend::adamw(const AdamStep& op) {
  add_pass(op.grad, op.master, op.master, op.mean, op.mean, op.variance, op.variance, op.narrow);
}

void MetaBackend::quantize(const Tensor& x, const Tensor&, const Tensor& out, const Tensor&) {
  add_pass(x, out);
}

void MetaBackend::update_scales(const ScaleUpdate& op) { add_pass(op.history); }

}  // namespace bevatron
