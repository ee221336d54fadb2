#include "backend/cpu/cpu_backend.h"
#include "backend/router_rows.h"

namespace bevatron::cpu {
namespace {

/// Returns the log of the sum of exp(logits).
float score_token(const Kernels& kernels, RouterScore kind, const float* logits, float* scores,
                  int64_t experts) {
  const SoftmaxState state = kernels.softmax.stats(logits, experts);
  switch (kind) {
    case RouterScore::softmax:
      kernels.softmax.exp_slope({}, logits, state.max, 1 / state.sum, scores, experts);
      break;
    case RouterScore::sigmoid:
      std::copy_n(logits, experts, scores);
      kernels.typed.f32->activate({.kind = Activation::sigmoid,
                                   .shape = {1, experts},
                                   .x = {reinterpret_cast<std::byte*>(scores)},
                                   .out = {reinterpret_cast<std::byte*>(scores)}});
      break;
    case RouterScore::sqrt_softplus:
      std::transform(logits, logits + experts, scores, router_rows::sqrt_softplus);
      break;
  }
  return state.max + std::log(state.sum);
}

}  // namespace

void CpuBackend::compute(const Route& op) {
  const int64_t tokens = op.logits.rows();
  const Tensor sums = empty(DType::f32, {tokens, op.options.groups});
  const Tensor places =
      empty(DType::i32, {tokens, router_rows::Choice::scratch_places(op.options)});
  const router_rows::Choice choice(op, sums, places);
  team_.for_rows(op.logits.shape(), [&](Worker& worker, int64_t first, int64_t end) {
    for (int64_t token = first; token < end; ++token) {
      *op.log_sums.data<float>(token) =
          score_token(worker.kernels, op.options.score, op.logits.data<float>(token),
                      op.scores.data<float>(token), op.logits.cols());
      choice.make(token);
    }
  });
}

void CpuBackend::compute(const RouterLoss& op) {
  const router_rows::Terms terms(op.terms, op.scores, op.log_sums);
  sum_ranges(op.scores.rows(), ceil_div(Team::kTaskElements, op.scores.cols()), op.total,
             [&](Worker& /*worker*/, int64_t first, int64_t end) {
               double sum = 0;
               for (int64_t token = first; token < end; ++token) sum += terms.of(token);
               return sum;
             });
}

void CpuBackend::compute(const RouteBackward& op) {
  const router_rows::Gradient gradient(op);
  team_.for_rows(op.logits_grad.shape(), [&](Worker& /*worker*/, int64_t first, int64_t end) {
    for (int64_t token = first; token < end; ++token) gradient.make(token);
  });
}

void CpuBackend::compute(const Jitter& op) {
  const int64_t width = op.x.cols();
  const auto rate = static_cast<float>(op.noise.rate);
  team_.for_rows(op.x.shape(), [&](Worker& worker, int64_t first, int64_t end) {
    float* buffer = worker.scratch(width);
    for (int64_t row = first; row < end; ++row) {
      const float* x = worker.read_row(op.x, row, buffer);
      float* out = Worker::output(op.out, row, buffer);
      const RandomKey stream = dropout_of(op.noise, row).key;
#pragma omp simd
      for (int64_t c = 0; c < width; ++c)
        out[c] = x[c] * router_rows::jitter_factor(stream, c, rate);
      worker.write_row(out, op.out, row);
    }
  });
}

}  // namespace bevatron::cpu
