#include "formats/megatron/optimizer_writer.h"

#include "formats/megatron/schedule_names.h"

namespace bevatron::megatron {
namespace {

Pickled pickle_group(const OptimizerProgress& progress, bool decays, bool of_experts,
                     const std::vector<Pickled>& numbers) {
  const LrSchedule schedule(progress.schedule, progress.schedule_position);
  return Pickled::dict({{"params", Pickled::list(numbers)},
                        {"step", progress.steps},
                        {"lr", schedule.learning_rate()},
                        {"max_lr", progress.schedule.max_lr},
                        {"min_lr", progress.schedule.min_lr},
                        {"betas", Pickled::tuple({progress.adam->beta1, progress.adam->beta2})},
                        {"eps", progress.adam->epsilon},
                        {"bias_correction", true},
                        {"weight_decay", decays ? schedule.weight_decay() : 0.0},
                        {"wd_mult", decays ? 1.0 : 0.0},
                        {"lr_mult", 1.0},
                        {"is_expert_parallel", of_experts},
                        {"is_decoupled_lr", false}});
}

Pickled pickle_schedule(const OptimizerProgress& progress) {
  const LrScheduleConfig& schedule = progress.schedule;
  return Pickled::dict(
      {{"max_lr", schedule.max_lr},
       {"min_lr", schedule.min_lr},
       {"lr_warmup_steps", schedule.warmup_samples},
       {"lr_decay_steps", schedule.decay_samples},
       {"lr_decay_style", kDecayStyles.at(static_cast<size_t>(schedule.style))},
       {"start_wd", schedule.start_weight_decay},
       {"end_wd", schedule.end_weight_decay},
       {"wd_incr_steps", schedule.weight_decay_samples},
       {"wd_incr_style", kWeightDecayStyles.at(static_cast<size_t>(schedule.weight_decay_style))},
       {"num_steps", progress.schedule_position.samples}});
}

Pickled pickle_number(float number, const std::vector<int64_t>& dims, TorchWriter& writer) {
  return writer.tensor(DType::f32, dims, [number](const TorchWriter::Sink& sink) {
    sink(Tensor::borrow(std::span(&number, 1)));
  });
}

Pickled pickle_scaler(const LossScaleState& state, TorchWriter& writer) {
  return Pickled::dict({{"scale", pickle_number(static_cast<float>(state.scale), {1}, writer)},
                        {"growth_tracker", state.clean_steps},
                        {"hysteresis_tracker", state.hysteresis_left}});
}

/// One of the optimizers that Megatron chains.
struct Link {
  bool of_experts = false;
  bool has_vectors = true;  ///< On any rank, since all have the same groups.
};

Pickled pickle_link(const OptimizerProgress& progress,
                    std::span<const PickledAdamTensors> parameters, const ExportLayout& layout,
                    Link link, TorchWriter& writer) {
  Pickled::Entries states;
  std::vector<Pickled> groups;
  std::vector<Pickled> master_groups;
  for (const bool vectors : {false, true}) {
    if (vectors && !link.has_vectors) break;
    std::vector<Pickled> numbers;
    std::vector<Pickled> masters;
    for (const PickledAdamTensors& parameter : parameters) {
      const bool apart = parameter.of_experts && layout.grid.has_two_grids();
      if (parameter.vector != vectors || apart != link.of_experts) continue;
      numbers.emplace_back(std::ssize(states));
      Pickled::Entries state{{"exp_avg", parameter.mean}, {"exp_avg_sq", parameter.variance}};
      // PyTorch's AdamW needs a count here, and Transformer Engine's Adam fails on one.
      if (layout.layer_kind == LayerKind::local) {
        state.emplace_back("step", pickle_number(static_cast<float>(progress.steps), {}, writer));
      }
      states.emplace_back(numbers.back(), Pickled::dict(state));
      if (parameter.master) masters.push_back(*parameter.master);
    }
    groups.push_back(pickle_group(progress, !vectors, link.of_experts, numbers));
    master_groups.push_back(Pickled::list(masters));
  }

  Pickled::Entries optimizer{{"state", Pickled::dict(states)},
                             {"param_groups", Pickled::list(groups)}};
  if (layout.dtype != DType::f32) {
    optimizer = {{"optimizer", Pickled::dict(optimizer)},
                 {"fp32_from_fp16_params", Pickled::list(master_groups)}};
  }
  if (progress.loss_scale) {
    optimizer.emplace_back("grad_scaler", pickle_scaler(*progress.loss_scale, writer));
  }
  return Pickled::dict(optimizer);
}

}  // namespace

Pickled::Entries optimizer_entries(const OptimizerProgress& progress,
                                   std::span<const PickledAdamTensors> parameters,
                                   const ExportLayout& layout, bool experts_have_biases,
                                   TorchWriter& writer) {
  Pickled optimizer = pickle_link(progress, parameters, layout, {}, writer);
  if (layout.grid.has_two_grids()) {
    optimizer = Pickled::list({optimizer, pickle_link(progress, parameters, layout,
                                                      {true, experts_have_biases}, writer)});
  }
  return {{"optimizer", optimizer}, {"opt_param_scheduler", pickle_schedule(progress)}};
}

Pickled::Entries optimizer_arguments(const OptimizerProgress& progress) {
  const LrScheduleConfig& schedule = progress.schedule;
  return {{"optimizer", "adam"},
          {"adam_beta1", progress.adam->beta1},
          {"adam_beta2", progress.adam->beta2},
          {"adam_eps", progress.adam->epsilon},
          {"lr_warmup_init", schedule.initial_lr},
          {"lr_wsd_decay_samples", schedule.wsd_decay_samples},
          {"lr_wsd_decay_style", kWsdStyles.at(static_cast<size_t>(schedule.wsd_style))}};
}

}  // namespace bevatron::megatron
