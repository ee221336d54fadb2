#include "formats/megatron/optimizer_reader.h"

#include <algorithm>
#include <array>
#include <map>

#include "formats/megatron/names.h"
#include "formats/megatron/schedule_names.h"
#include "formats/megatron/vision.h"

namespace bevatron::megatron {
namespace {

template <class Style>
Style style_named(std::span<const char* const> names, const std::string& name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) fail("its schedule `{}` is not supported", name);
  return static_cast<Style>(found - names.begin());
}

TiledMatrix matrix_like(const TorchFile& file, const PickleValue& value,
                        const TorchTensor& parameter) {
  const auto tensor = file.tensor(value, "the optimizer's state");
  if (!tensor || tensor->dims != parameter.dims || tensor->dtype != DType::f32) {
    fail("its tensors do not line up with the model's parameters");
  }
  return TiledMatrix(tensor->matrix("the optimizer's state"));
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
int64_t read_adam_steps(const SavedValue& adam) {
  const TorchFile& file = *adam.file;
  const PickleFields state(*adam.value, file.root().origin());
  std::vector<const PickleValue*> holders = state["param_groups"].value().items;
  if (const PickleValue* by_number = adam.value->find("state")) {
    holders.push_back(by_number);  // torch_dist keeps one for all.
    if (!by_number->entries.empty()) holders.push_back(by_number->entries.front().second);
  }
  for (const PickleValue* holder : holders) {
    for (const char* key : {"step", "common_step"}) {
      if (holder->find(key) == nullptr) continue;
      const double steps = file.number({*holder, state.origin()}, key);
      if (steps >= 1 && steps < 0x1p53) return static_cast<int64_t>(steps);
    }
  }
  fail("it does not record the number of steps");
}

}  // namespace

bool holds(Holding holding, std::string_view name) {
  return holding == Holding::all || is_of_experts(name) == (holding == Holding::experts);
}

void expect_plain_adam(const PickleFields& args) {
  const auto name = args.get<std::string>("optimizer", "adam");
  if (name != "adam") fail("it is that of --optimizer {}", name);
  if (args.has("decoupled_lr")) fail("its embeddings have a rate of their own, --decoupled-lr");
  if (!args.get("decoupled_weight_decay", true)) fail("its weight decay is part of the gradient");
}

void expect_one_buffer_each(const PickleFields& args) {
  if (args.get("fp8_param_gather", false)) fail("--fp8-param-gather has split its flat buffers");
}

bool was_trained(std::string_view name, const PickleFields& args) {
  if (name.ends_with(kExpertBiasName)) return false;
  if (name.starts_with("vision_projection.")) return true;
  return !args.get(name.starts_with(kVisionPrefix) ? "freeze_ViT" : "freeze_LM", false);
}

std::vector<const PickleValue*> chain_links(const PickleValue& optimizer) {
  std::vector<const PickleValue*> links = optimizer.items;
  for (const auto& [key, link] : optimizer.entries) {
    if (key->kind == PickleValue::Kind::integer) links.push_back(link);
  }
  return links.empty() ? std::vector{&optimizer} : links;
}

std::vector<AdamMatrices> read_numbered_state(const TorchFile& file, const PickleValue& link,
                                              std::span<const TorchTensor> parameters) {
  const PickleValue* inner = link.find("optimizer");
  const PickleFields state(inner != nullptr ? *inner : link, file.root().origin());
  std::map<int64_t, const PickleValue*> by_number;
  for (const auto& [number, value] : state["state"].value().entries) {
    by_number[number->integer] = value;
  }
  const PickleValue* masters = link.find("fp32_from_fp16_params");
  const std::vector<const PickleValue*>& groups = state["param_groups"].value().items;

  std::vector<std::optional<AdamMatrices>> found(parameters.size());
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
      AdamMatrices matrices{matrix_like(file, adam["exp_avg"].value(), parameter),
                            matrix_like(file, adam["exp_avg_sq"].value(), parameter)};
      if (masters != nullptr) {
        matrices.master = matrix_like(file, *masters->items[index]->items[i], parameter);
      }
      found[members[i]] = std::move(matrices);
    }
  }
  std::vector<AdamMatrices> states;
  for (std::optional<AdamMatrices>& matrices : found) {
    if (!matrices) fail("some parameters have no state");
    states.push_back(*std::move(matrices));
  }
  return states;
}

OptimizerParts find_optimizer_parts(const TorchFile& file, const PickleFields& root) {
  // All the optimizers of a chain take the same steps.
  const PickleValue* outer = chain_links(root["optimizer"].value()).front();
  const PickleValue* inner = outer->find("optimizer");
  return {{&file, inner != nullptr ? inner : outer}, {&file, outer->find("grad_scaler")}};
}

OptimizerProgress read_optimizer_progress(const PickleFields& root, const OptimizerParts& parts) {
  const PickleFields args = root["args"];
  const PickleFields scheduler = root["opt_param_scheduler"];
  OptimizerProgress progress{
      .steps = read_adam_steps(parts.adam),
      .schedule = read_schedule(scheduler, args),
      .schedule_position = {.samples = scheduler.get<int64_t>("num_steps")},
      .adam = AdamSettings{args.get("adam_beta1", 0.9), args.get("adam_beta2", 0.999),
                           args.get("adam_eps", 1e-8)}};
  const auto [file, scaler] = parts.scaler;
  if (scaler != nullptr && scaler->find("scale") != nullptr) {
    const PickleFields fields(*scaler, root.origin());
    progress.loss_scale = {file->number(fields, "scale"), fields.get<int64_t>("growth_tracker"),
                           fields.get<int64_t>("hysteresis_tracker")};
  }
  return progress;
}

void add_optimizer(CheckpointInfo& info, const std::function<OptimizerProgress()>& read) {
  if (!info.training) return;
  try {
    info.training->optimizer = read();
  } catch (const DamagedCheckpoint&) {
    throw;
  } catch (const Error& reason) {
    info.optimizer_fault = reason.what();
  }
}

void place_parameter(Importer& importer, const ForeignTensor& tensor, const TiledMatrix& weights,
                     const AdamMatrices* state) {
  importer.place(tensor, state != nullptr && state->master ? *state->master : weights);
  if (state == nullptr) return importer.leave_out_adam(tensor);
  importer.place(tensor.with_prefix(kAdamMeanPrefix), state->mean);
  importer.place(tensor.with_prefix(kAdamVariancePrefix), state->variance);
}

}  // namespace bevatron::megatron
