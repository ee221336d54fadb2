#include "checkpoint/megatron/optimizer_reader.h"

#include <algorithm>
#include <array>
#include <map>

#include "checkpoint/megatron/schedule_names.h"

namespace bevatron::megatron {
namespace {

template <class Style>
Style style_named(std::span<const char* const> names, const std::string& name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) fail("its schedule `{}` is not supported", name);
  return static_cast<Style>(found - names.begin());
}

/// PyTorch's state dict, which Megatron's mixed-precision optimizer wraps in one of its own.
PickleFields torch_state(const TorchFile& file) {
  const PickleFields outer = file.root()["optimizer"];
  const PickleFields state = outer.has("optimizer") ? outer["optimizer"] : outer;
  if (!state.has("state") || state["state"].value().entries.empty()) {
    fail("the file holds no Adam tensors, as is the case under --use-distributed-optimizer");
  }
  return state;
}

TorchTensor tensor_like(const TorchFile& file, const PickleValue& value,
                        const TorchTensor& parameter) {
  const auto tensor = file.tensor(value, "the optimizer's state");
  if (!tensor || tensor->dims != parameter.dims || tensor->dtype != DType::f32) {
    fail("its tensors do not line up with the model's parameters");
  }
  return *tensor;
}

LrScheduleConfig read_schedule(const PickleFields& saved, const PickleFields& args) {
  if (args.has("lr_decay_tokens")) fail("its schedule counts tokens");
  LrScheduleConfig schedule{
      .max_lr = saved.get<double>("max_lr"),
      .min_lr = saved.get<double>("min_lr"),
      .initial_lr = args.get("lr_warmup_init", 0.0),
      .warmup_samples = saved.get<double>("lr_warmup_steps"),
      .decay_samples = saved.get<int64_t>("lr_decay_steps"),
      .style = style_named<DecayStyle>(kDecayStyles, saved.get<std::string>("lr_decay_style")),
      .wsd_decay_samples = args.get<int64_t>("lr_wsd_decay_samples", 0),
      .wsd_style = style_named<WsdDecayStyle>(
          kWsdStyles, args.get<std::string>("lr_wsd_decay_style", "exponential")),
      .start_weight_decay = saved.get<double>("start_wd"),
      .end_weight_decay = saved.get<double>("end_wd"),
      .weight_decay_samples = saved.get<int64_t>("wd_incr_steps"),
      .weight_decay_style = style_named<WeightDecayStyle>(kWeightDecayStyles,
                                                          saved.get<std::string>("wd_incr_style"))};
  if (args.has("lr_wsd_decay_iters")) {
    const std::array factors{args.get<int64_t>("lr_wsd_decay_iters"),
                             args.get<int64_t>("global_batch_size")};
    schedule.wsd_decay_samples = element_count(factors).value_or(0);
  }
  return schedule;
}

/// Apex and Transformer Engine count steps in each group, and PyTorch in each parameter's state.
int64_t read_adam_steps(const TorchFile& file) {
  const PickleFields state = torch_state(file);
  std::vector<const PickleValue*> holders = state["param_groups"].value().items;
  holders.push_back(state["state"].value().entries.front().second);
  for (const PickleValue* holder : holders) {
    if (holder->find("step") == nullptr) continue;
    const double steps = file.number({*holder, state.origin()}, "step");
    if (steps >= 1 && steps < 0x1p53) return static_cast<int64_t>(steps);
  }
  fail("it does not record the number of steps");
}

}  // namespace

std::vector<AdamTensors> read_adam_tensors(const TorchFile& file,
                                           std::span<const TorchTensor> parameters) {
  const PickleFields state = torch_state(file);
  std::map<int64_t, const PickleValue*> by_number;
  for (const auto& [number, value] : state["state"].value().entries) {
    by_number[number->integer] = value;
  }
  const PickleValue* masters = file.root()["optimizer"].value().find("fp32_from_fp16_params");
  const std::vector<const PickleValue*>& groups = state["param_groups"].value().items;

  std::vector<AdamTensors> tensors(parameters.size());
  for (size_t index = 0; index < groups.size(); ++index) {
    const PickleFields group(*groups[index], state.origin());
    const auto numbers = group.get<std::vector<int64_t>>("params");
    if (numbers.empty()) continue;
    const bool vectors = group.get("wd_mult", group.get("weight_decay", 1.0)) == 0;
    std::vector<size_t> members;
    for (size_t i = 0; i < parameters.size(); ++i) {
      if ((parameters[i].dims.size() == 1) == vectors) members.push_back(i);
    }
    if (members.size() != numbers.size() || group.get("lr_mult", 1.0) != 1 ||
        (masters != nullptr && (index >= masters->items.size() ||
                                masters->items[index]->items.size() != numbers.size()))) {
      fail("its parameter groups are not Megatron's usual two");
    }
    for (size_t i = 0; i < members.size(); ++i) {
      if (!by_number.contains(numbers[i])) fail("some parameters have no state");
      const PickleFields adam(*by_number[numbers[i]], state.origin());
      const TorchTensor& parameter = parameters[members[i]];
      AdamTensors& found = tensors[members[i]];
      found = {tensor_like(file, adam["exp_avg"].value(), parameter),
               tensor_like(file, adam["exp_avg_sq"].value(), parameter)};
      if (masters != nullptr) {
        found.master = tensor_like(file, *masters->items[index]->items[i], parameter);
      }
    }
  }
  if (std::ranges::any_of(tensors, [](const AdamTensors& found) { return !found.mean.file; })) {
    fail("some parameters have no state");
  }
  return tensors;
}

OptimizerProgress read_optimizer_progress(const TorchFile& file) {
  const PickleFields root = file.root();
  const PickleFields args = root["args"];
  const PickleFields scheduler = root["opt_param_scheduler"];
  OptimizerProgress progress{
      .adam_steps = read_adam_steps(file),
      .schedule = read_schedule(scheduler, args),
      .schedule_position = {.samples = scheduler.get<int64_t>("num_steps")},
      .adam = AdamSettings{args.get("adam_beta1", 0.9), args.get("adam_beta2", 0.999),
                           args.get("adam_eps", 1e-8)}};
  const PickleValue* scaler = root["optimizer"].value().find("grad_scaler");
  if (scaler != nullptr && scaler->find("scale") != nullptr) {
    const PickleFields fields(*scaler, root.origin());
    progress.loss_scale = {file.number(fields, "scale"), fields.get<int64_t>("growth_tracker"),
                           fields.get<int64_t>("hysteresis_tracker")};
  }
  return progress;
}

}  // namespace bevatron::megatron
