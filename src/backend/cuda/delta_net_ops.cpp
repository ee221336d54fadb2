// The ops of a gated DeltaNet layer.

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/kernel.h"

namespace bevatron::cuda {
namespace {

kernels::ConvInputs conv_inputs(const Tensor& x, const Tensor& weight, const Tensor& offsets) {
  return {x, weight, array_of<int32_t>(offsets), offsets.rows() - 1};
}

/// The unit queries and keys and the gates of a DeltaRule, with the memory that holds them.
class PreparedTokens {
 public:
  PreparedTokens(const Site& site, const DeltaRule& op)
      : queries_(site.aligned(DType::f32, op.in.query.shape())),
        keys_(site.aligned(DType::f32, op.in.key.shape())),
        gates_(site.backend.empty(DType::u8, {op.in.beta.count(), sizeof(kernels::TokenGates)})) {
    require(op.key_size <= kLargestTeam, "a team has a lane for each row of a state");
    const kernels::DeltaSizes sizes{op.heads(), op.heads() / op.key_heads(), op.key_size,
                                    op.value_size()};
    auto* gates = reinterpret_cast<kernels::TokenGates*>(gates_.address());
    site.gpu.launch(kernels::DeltaGates{op.in.beta, op.in.alpha, as_row(op.log_rate),
                                        as_row(op.alpha_bias), gates});
    site.gpu.launch(
        kernels::DeltaDirections{sizes, op.in.query, sizes.query_length(), {}, queries_});
    site.gpu.launch(kernels::DeltaDirections{sizes, op.in.key, 1, {}, keys_});
    tokens_ = {sizes, queries_, keys_, gates, array_of<int32_t>(op.offsets), op.segments()};
  }

  const kernels::DeltaTokens& tokens() const { return tokens_; }

 private:
  Tensor queries_;
  Tensor keys_;
  Tensor gates_;
  kernels::DeltaTokens tokens_{};
};

/// A row for each span, with the fields of a DeltaSpan.
Tensor upload_spans(Backend& backend, const DeltaRule& op) {
  const Tensor host = backend.uploaded_values(op.offsets);
  const auto offsets = host.values<int32_t>();
  std::vector<int32_t> fields;
  for (size_t s = 0; s + 1 < offsets.size(); ++s) {
    for (int32_t first = offsets[s]; first < offsets[s + 1]; first += DeltaRule::kSpan) {
      const int32_t end = std::min<int32_t>(first + DeltaRule::kSpan, offsets[s + 1]);
      fields.insert(fields.end(), {first, end, first > offsets[s], end < offsets[s + 1]});
    }
  }
  constexpr int64_t kFields = sizeof(kernels::DeltaSpan) / sizeof(int32_t);
  return backend.upload(
      Tensor::borrow(std::span(fields)).reshape({std::ssize(fields) / kFields, kFields}));
}

}  // namespace

void CudaBackend::compute(const CausalConv& op) {
  launch(kernels::Convolve{conv_inputs(op.x, op.weight, op.offsets), {}, op.out});
}

void CudaBackend::compute(const CausalConvBackward& op) {
  const kernels::ConvInputs inputs = conv_inputs(op.x, op.weight, op.offsets);
  const Tensor sum_grads = site_.aligned(DType::f32, op.x.shape());
  launch(kernels::Convolve{inputs, op.out_grad, sum_grads});
  launch(kernels::ConvolveBackward{inputs, sum_grads, op.x_grad});
  if (!op.weight_grad.sum) return;
  const Tensor strips =
      site_.aligned(DType::f32, {kernels::strips_in(op.x.rows()), op.weight.count()});
  launch(kernels::ConvolveWeightStrips{inputs, sum_grads, strips});
  sum_strips(strips, op.weight_grad);
}

void CudaBackend::compute(const DeltaRule& op) {
  const PreparedTokens prepared(site_, op);
  launch(kernels::DeltaScan{prepared.tokens(), op.in.value, op.out, {}, op.marks, op.states});
}

void CudaBackend::compute(const DeltaRuleBackward& op) {
  const DeltaRule& rule = op.forward;
  const PreparedTokens prepared(site_, rule);
  const kernels::DeltaTokens& in = prepared.tokens();
  const Tensor written = site_.aligned(DType::f32, rule.in.value.shape());
  const Tensor written_grad = site_.aligned(DType::f32, written.shape());
  const Tensor mark_grads = site_.aligned(DType::f32, rule.marks_shape());
  launch(kernels::DeltaScan{.in = in, .values = rule.in.value, .written = written});
  launch(kernels::DeltaScanBackward{in, op.out_grad, written_grad, op.grads.value, mark_grads});

  const Shape by_key{written.rows(), rule.heads() * rule.key_size};
  const Tensor query_grads = site_.aligned(DType::f32, by_key);
  const Tensor key_grads = site_.aligned(DType::f32, by_key);
  const Tensor decay_grads = site_.aligned(DType::f32, by_key);
  const Tensor spans = upload_spans(*this, rule);
  launch(kernels::DeltaRowGradients{
      in, reinterpret_cast<const kernels::DeltaSpan*>(spans.address()), spans.rows(), rule.marks,
      mark_grads, written, written_grad, op.out_grad, query_grads, key_grads, decay_grads});
  launch(kernels::DeltaDirections{in.sizes, rule.in.query, in.sizes.query_length(), query_grads,
                                  op.grads.query});
  launch(kernels::DeltaDirections{in.sizes, rule.in.key, 1, key_grads, op.grads.key});

  const Tensor terms = site_.aligned(DType::f32, {written.rows(), 2 * rule.heads()});
  launch(kernels::DeltaGateGradients{in, written, written_grad, decay_grads, op.grads.beta,
                                     op.grads.alpha, terms});
  if (op.log_rate_grad.sum) compute(SumRows{terms.slice_cols(0, rule.heads()), op.log_rate_grad});
  if (op.alpha_bias_grad.sum) {
    compute(SumRows{terms.slice_cols(rule.heads(), rule.heads()), op.alpha_bias_grad});
  }
}

}  // namespace bevatron::cuda
