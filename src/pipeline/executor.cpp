#include "pipeline/executor.h"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <utility>

#include "params/weight_gatherer.h"
#include "pipeline/message_order.h"

namespace bevatron {
namespace {

/// Ends a teacher's pass before its logits, which the student's loss makes a chunk at a time.
class LessonTaker final : public Objective {
 public:
  explicit LessonTaker(Lesson& lesson) : lesson_(lesson) {}

  void add_loss(const Prediction& prediction, const Tensor& /*totals*/,
                float /*gradient_scale*/) const override {
    lesson_ = {&prediction.output, prediction.states.value};
  }

 private:
  Lesson& lesson_;
};

}  // namespace

/// The state of one batch on its way through a schedule.
class Executor::Run {
 public:
  /// Without a reducer it only evaluates.
  Run(Executor& executor, std::span<const Microbatch> batch,
      std::span<const GradientScales> gradient_scales, Tensor loss_total, Tensor side_totals,
      GradientReducer* reducer, const Objective* objective = nullptr)
      : executor_(executor),
        batch_(batch),
        gradient_scales_(gradient_scales),
        loss_total_(std::move(loss_total)),
        side_totals_(std::move(side_totals)),
        reducer_(reducer),
        objective_(objective),
        activations_(executor.backend_, executor.ranks_, Channel::forward),
        gradients_(executor.backend_, executor.ranks_, Channel::backward) {}

  void follow(const std::vector<Action>& schedule) {
    // Backward passes keep an early stage from running ahead. Without them, its outputs must.
    const size_t unbounded = std::numeric_limits<size_t>::max();
    const bool bounded = reducer_ == nullptr && executor_.chunks_.size() == 1;
    if (executor_.fp8_ != nullptr) executor_.fp8_->forget_weights();
    weights_.emplace(executor_.params_, executor_.mesh_, parts_of(schedule));
    if (executor_.teacher_params_ != nullptr)
      teacher_weights_.emplace(*executor_.teacher_params_, executor_.mesh_,
                               teacher_parts(schedule));
    for (const Action& action : schedule) {
      perform(action);
      weights_->end_part();
      if (teacher_weights_) teacher_weights_->end_part();
      activations_.drain_to(bounded ? executor_.ranks_.size() : unbounded);
      gradients_.drain_to(unbounded);
    }
    activations_.drain_to(0);
    gradients_.drain_to(0);
  }

 private:
  /// A forward pass that awaits its backward pass.
  struct Open {
    Tape tape{true};
    std::vector<GradSlot> input_grads;
    std::vector<GradSlot> output_grads;
  };

  std::vector<ModelPart> parts_of(const std::vector<Action>& schedule) const {
    std::vector<ModelPart> all;
    for (const Action& action : schedule) {
      if (action.kind != ActionKind::forward && action.kind != ActionKind::backward) continue;
      std::vector<ModelPart> parts = executor_.chunks_[action.chunk]->parts(reducer_ != nullptr);
      if (action.kind == ActionKind::backward) std::ranges::reverse(parts);
      all.insert(all.end(), parts.begin(), parts.end());
    }
    return all;
  }

  std::vector<ModelPart> teacher_parts(const std::vector<Action>& schedule) const {
    std::vector<ModelPart> all;
    for (const Action& action : schedule) {
      if (action.kind != ActionKind::forward) continue;
      const std::vector<ModelPart> parts = executor_.teacher_chunks_[action.chunk]->parts(false);
      all.insert(all.end(), parts.begin(), parts.end());
    }
    return all;
  }

  /// Its input is the message's last tensor. The last stage has no output, and fills `lesson`.
  std::vector<Var> run_teacher(const Action& action, Lesson& lesson) {
    std::vector<Var> inputs;
    if (!message_.empty()) {
      inputs.push_back({message_.back()});
      message_.pop_back();
    }
    Tape tape(false);
    const LessonTaker taker(lesson);
    const StageRun run{.tape = tape,
                       .batch = batch_[action.microbatch],
                       .before_part = [this] { teacher_weights_->begin_part(); },
                       .objective = &taker};
    return executor_.teacher_chunks_[action.chunk]->forward(run, std::move(inputs));
  }

  void begin_part() {
    // Their 8-bit casts would add up to the whole model.
    if (executor_.fp8_ != nullptr && executor_.params_.shards_weights())
      executor_.fp8_->forget_weights();
    weights_->begin_part();
  }

  void perform(const Action& action) {
    switch (action.kind) {
      case ActionKind::receive_activations: message_ = activations_.receive(); break;
      case ActionKind::forward: forward(action); break;
      case ActionKind::send_activations: activations_.send(std::exchange(message_, {})); break;
      case ActionKind::receive_gradients: message_ = gradients_.receive(); break;
      case ActionKind::backward: backward(action); break;
      case ActionKind::send_gradients: gradients_.send(std::exchange(message_, {})); break;
      case ActionKind::expect_activations: activations_.expect(); break;
      case ActionKind::expect_gradients: gradients_.expect(); break;
    }
  }

  void forward(const Action& action) {
    const bool training = reducer_ != nullptr;
    Fp8Scaling* fp8 = executor_.fp8_;
    Lesson lesson;
    const std::vector<Var> taught =
        teacher_weights_ ? run_teacher(action, lesson) : std::vector<Var>();
    Open pass{Tape(training)};
    std::vector<Var> inputs;
    for (const Tensor& tensor : std::exchange(message_, {})) {
      pass.input_grads.push_back(inputs.emplace_back(pass.tape.track(tensor)).grad);
    }
    const bool last = action.microbatch == std::ssize(batch_) - 1;
    const StageRun run{pass.tape,
                       batch_[action.microbatch],
                       loss_total_,
                       side_totals_,
                       training ? gradient_scales_[action.microbatch] : GradientScales(),
                       fp8 != nullptr ? fp8->begin_forward(training) : Fp8Pass(),
                       [this] { begin_part(); },
                       [this, last](ParamRange params) { reducer_->on_gradients(params, last); },
                       objective_,
                       lesson.states ? &lesson : nullptr};
    for (const Var& output : executor_.chunks_[action.chunk]->forward(run, std::move(inputs))) {
      message_.push_back(output.value);
      pass.output_grads.push_back(output.grad);
    }
    for (const Var& output : taught) message_.push_back(output.value);
    if (!training) return;
    if (fp8 != nullptr) fp8->end_forward();
    open_.emplace(std::pair(action.microbatch, action.chunk), std::move(pass));
  }

  void backward(const Action& action) {
    Open pass = std::move(open_.extract({action.microbatch, action.chunk}).mapped());
    for (size_t i = 0; i < message_.size(); ++i) {
      pass.output_grads.at(i).add(executor_.backend_, message_[i]);
    }
    message_.clear();
    pass.tape.backward();
    for (const GradSlot& slot : pass.input_grads) message_.push_back(slot.take());
    if (executor_.fp8_ != nullptr) executor_.fp8_->end_backward();
  }

  Executor& executor_;
  std::span<const Microbatch> batch_;
  std::span<const GradientScales> gradient_scales_;
  Tensor loss_total_;
  Tensor side_totals_;
  GradientReducer* reducer_;
  const Objective* objective_;
  std::optional<WeightGatherer> weights_;
  std::optional<WeightGatherer> teacher_weights_;
  StageLink activations_;
  StageLink gradients_;
  std::vector<Tensor> message_;  ///< Just received, or about to be sent.
  std::map<std::pair<int, int>, Open> open_;
};

Executor::Executor(std::vector<Stage*> chunks, ParamStore& params, Fp8Scaling* fp8,
                   Backend& backend, Mesh& mesh, int microbatch_group)
    : chunks_(std::move(chunks)),
      params_(params),
      fp8_(fp8),
      backend_(backend),
      mesh_(mesh),
      ranks_(*mesh.pp),
      microbatch_group_(microbatch_group) {}

std::vector<Action> Executor::own_schedule(Scheduler scheduler, size_t microbatches) const {
  const PipelineShape shape{ranks_.size(), static_cast<int>(chunks_.size()),
                            static_cast<int>(microbatches), microbatch_group_};
  if (!ranks_.messages_may_block()) return scheduler(shape, ranks_.rank());
  std::vector<std::vector<Action>> schedules(shape.ranks);
  for (int rank = 0; rank < shape.ranks; ++rank) schedules[rank] = scheduler(shape, rank);
  return with_ordered_messages(schedules, ranks_.rank());
}

void Executor::add_teacher(std::vector<Stage*> chunks, ParamStore& params) {
  teacher_chunks_ = std::move(chunks);
  teacher_params_ = &params;
}

void Executor::evaluate(std::span<const Microbatch> batch, const Tensor& loss_total,
                        const Objective* objective) {
  Run(*this, batch, {}, loss_total, {}, nullptr, objective)
      .follow(own_schedule(evaluation_schedule, batch.size()));
}

void Executor::train(std::span<const Microbatch> batch,
                     std::span<const GradientScales> gradient_scales, const Tensor& loss_total,
                     const Tensor& side_totals, GradientReducer& reducer) {
  Run(*this, batch, gradient_scales, loss_total, side_totals, &reducer)
      .follow(own_schedule(training_schedule, batch.size()));
  reducer.finish();
  if (fp8_ != nullptr) fp8_->end_step();
}

}  // namespace bevatron
