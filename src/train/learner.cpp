#include "train/learner.h"

#include <array>
#include <cmath>

#include "comm/collectives.h"

namespace bevatron {
namespace {

constexpr int kMaxHopelessOverflows = 10;

ParamStore& allocated(GptModel& model) {
  model.allocate();
  return model.params();
}

}  // namespace

Learner::Learner(const TrainConfig& config, GptModel& model, Backend& backend, Mesh& mesh)
    : config_(config),
      model_(model),
      backend_(backend),
      mesh_(mesh),
      optimizer_(config.optimizer, allocated(model), backend, mesh),
      executor_(make_executor(model, backend, mesh)),
      schedule_(config.learning_rate),
      scaler_(config.loss_scale) {}

StepRecord Learner::step(const Progress& done, const StepSize& size,
                         std::span<const Microbatch> batch) {
  StepRecord record{.size = size, .lr = schedule_.learning_rate(), .loss_scale = scaler_.scale()};

  // The scales count all ranks' microbatches, so that 16-bit gradients round and overflow alike on
  // any layout. Both means start from a full batch, and are corrected below.
  const auto microbatches = static_cast<double>(batch.size() * mesh_.dp->size());
  const auto all_tokens = static_cast<double>(size.batch_size * size.seq_length);
  std::vector<float> scales;
  for (const Microbatch& microbatch : batch) {
    const double divisor =
        config_.per_token_loss ? all_tokens : microbatch.loss_weight() * microbatches;
    scales.push_back(divisor > 0 ? static_cast<float>(record.loss_scale / divisor) : 0);
  }
  const Tensor loss_total = backend_.zeros(DType::f64, {1});
  executor_.train(batch, scales, loss_total, optimizer_.reducer());

  const Totals totals = reduce_totals(loss_total, batch);
  record.size.contents = totals.contents;
  record.progress = after_step(done, record.size);
  double grad_scale = 1 / record.loss_scale;
  if (totals.loss.weight > 0) {
    grad_scale *= config_.per_token_loss ? all_tokens / totals.loss.weight
                                         : microbatches / totals.used_microbatches;
  }
  record.loss = totals.loss.mean();
  record.grad_norm = std::sqrt(totals.gradient_squares) * grad_scale;
  record.skipped = !std::isfinite(record.grad_norm) || !std::isfinite(record.loss);

  if (record.skipped) {
    handle_non_finite(record);
  } else {
    hopeless_overflows_ = 0;
    optimizer_.step(record.lr, schedule_.weight_decay(), grad_scale, record.grad_norm);
    schedule_.advance(size.batch_size, done.tokens);
    if (config_.report.num_zeros) record.num_zeros = std::llround(totals.zeros);
  }
  scaler_.update(record.skipped);
  record.next_lr = schedule_.learning_rate();
  record.next_loss_scale = scaler_.scale();
  return record;
}

Learner::Totals Learner::reduce_totals(const Tensor& loss_total,
                                       std::span<const Microbatch> batch) {
  const Tensor counts = backend_.zeros(DType::f64, {2});
  optimizer_.add_squares(StateKind::gradient, counts.slice_rows(0, 1));
  if (config_.report.num_zeros) optimizer_.add_zeros(StateKind::gradient, counts.slice_rows(1, 1));
  const Tensor own = backend_.to_host(counts);
  const LossSum term = own_loss_term(backend_, mesh_, loss_total, batch);
  std::array sums{term.loss, term.weight, *own.data<double>(0), *own.data<double>(1), 0.0,
                  0.0,       0.0};
  auto& [loss, weight, squares, zeros, samples, tokens, used] = sums;
  for (const Microbatch& microbatch : counts_batch(mesh_) ? batch : batch.first(0)) {
    samples += static_cast<double>(microbatch.samples);
    tokens += static_cast<double>(microbatch.real_tokens);
    used += microbatch.samples > 0 ? 1 : 0;
  }
  all_reduce(*mesh_.world, sums, Reduction::sum, "the loss and gradient norm");
  return {{loss, weight}, squares, zeros, {std::llround(samples), std::llround(tokens)}, used};
}

void Learner::handle_non_finite(const StepRecord& record) {
  const int64_t iteration = record.progress.iteration;
  if (config_.execution.dtype != DType::f16) {
    fail(
        "training diverged at iteration {}: the loss is {} and the gradient of {} is not finite. "
        "This step changed no weight and no checkpoint. Lower --lr (now {:g}), warm up for longer, "
        "or check --clip-grad and --init-method-std",
        iteration, std::isnan(record.loss) ? "NaN" : fmt::format("{:g}", record.loss),
        name_non_finite_gradient(), record.lr);
  }
  if (scaler_.can_shrink() || ++hopeless_overflows_ < kMaxHopelessOverflows) return;
  fail(
      "fp16 has overflowed {} times in a row, up to iteration {}, at the smallest loss scale "
      "({:g}): "
      "the gradient of {} is not finite{}. Use --bf16, or lower --lr, --init-method-std or the "
      "scale "
      "(--loss-scale, --min-loss-scale)",
      kMaxHopelessOverflows, iteration, record.loss_scale, name_non_finite_gradient(),
      std::isfinite(record.loss) ? "" : ", nor is the loss");
}

// The last such tensor of the model: the backward pass met it first, and spoiled those before it.
std::string Learner::name_non_finite_gradient() {
  std::string name;
  for (const TensorPiece& piece : optimizer_.share_pieces(StateKind::gradient)) {
    const Tensor squares = backend_.zeros(DType::f64, {1});
    backend_.sum_squares(piece.values, squares);
    if (!std::isfinite(*backend_.to_host(squares).data<double>())) name = piece.name;
  }
  std::string last = "the loss";
  for (const std::string& found :
       all_gather_text(*mesh_.world, name, "the search for an overflow")) {
    if (!found.empty()) last = found;
  }
  return last;
}

double Learner::params_norm() {
  const Tensor squares = backend_.zeros(DType::f64, {1});
  optimizer_.add_squares(StateKind::master, squares);
  std::array sum{*backend_.to_host(squares).data<double>()};
  all_reduce(*mesh_.world, sum, Reduction::sum, "the parameters' norm");
  return std::sqrt(sum[0]);
}

OptimizerProgress Learner::progress() const {
  const OptimizerConfig& adam = config_.optimizer;
  OptimizerProgress progress{optimizer_.steps(), schedule_.config(), schedule_.position()};
  if (config_.loss_scale.rule != LossScaleRule::fixed) progress.loss_scale = scaler_.state();
  progress.adam = {adam.beta1, adam.beta2, adam.epsilon};
  return progress;
}

void Learner::restore(const OptimizerProgress& saved) {
  optimizer_.set_steps(saved.adam_steps);
  schedule_ = LrSchedule(saved.schedule, saved.schedule_position);
  if (saved.loss_scale) scaler_.restore(*saved.loss_scale);
}

}  // namespace bevatron
