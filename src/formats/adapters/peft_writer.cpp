#include <nlohmann/json.hpp>

#include <map>
#include <set>

#include "checkpoint/folders.h"
#include "checkpoint/safetensors.h"
#include "formats/adapters/modules.h"
#include "formats/adapters/peft.h"
#include "formats/adapters/with_base.h"
#include "formats/hugging_face/kept_config.h"
#include "formats/hugging_face/tokenizer_writer.h"
#include "formats/template_copy.h"
#include "formats/unfit_format.h"
#include "tensor/host.h"

namespace bevatron::peft {
namespace {

/// A module of transformers' model, and our pair on it.
struct Target {
  const Module* module;
  const AdaptedModule* pair;
};

hugging_face::ModelConfig base_config(const CheckpointInfo& info) {
  ModelSpec base = info.model;
  base.adapter.reset();
  base.look_ahead = {};
  hugging_face::ModelConfig config = hugging_face::nearest_config(base, info.family);
  if (config.model.kv_groups != base.kv_groups ||
      config.model.rotary.interleaved != base.rotary.interleaved) {
    fail<UnfitFormat>("--to peft: transformers arranges this model's weights in another way");
  }
  if (info.heritage) config.wrapper = hugging_face::wrapper_to_keep(*info.heritage, config);
  return config;
}

std::vector<Target> targets_among(const std::vector<Module>& modules, const AdapterSpec& adapter) {
  std::vector<Target> targets;
  for (const Module& module : modules) {
    const auto pair =
        std::ranges::find(adapter.modules, module.output_names(), &AdaptedModule::outputs);
    if (pair != adapter.modules.end()) targets.push_back({&module, &*pair});
  }
  if (targets.size() != adapter.modules.size()) {
    fail<UnfitFormat>(
        "--to peft: transformers fuses some of the matrices that are adapted apart here");
  }
  return targets;
}

std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

/// Short names where those choose the same, since other programs expect them. peft gives some of
/// them a second meaning beside experts.
std::set<std::string> module_names(const std::vector<Module>& modules,
                                   const std::vector<Target>& targets, const std::string& body,
                                   bool may_shorten) {
  std::set<std::string> full;
  std::set<std::string> ends;
  for (const Target& target : targets) {
    if (target.module->kind != Module::Kind::linear) continue;
    full.insert(body + target.module->name);
    ends.insert(last_part(target.module->name));
  }
  const auto chosen = std::ranges::count_if(
      modules, [&](const Module& module) { return ends.contains(last_part(module.name)); });
  return may_shorten && chosen == std::ssize(full) ? ends : full;
}

OrderedJson options_json(const AdapterSpec& adapter, const std::vector<Target>& targets,
                         const std::string& body) {
  const AdaptedModule& first = *targets.front().pair;
  std::map<std::string, int64_t> ranks;
  std::map<std::string, double> alphas;
  std::vector<std::string> parameters;
  for (const auto& [module, pair] : targets) {
    const std::string name =
        body + module->name + (module->kind == Module::Kind::router ? ".weight" : "");
    if (module->kind != Module::Kind::linear) parameters.push_back(name);
    if (pair->rank != first.rank) ranks[name] = pair->rank;
    if (pair->alpha != first.alpha) alphas[name] = pair->alpha;
  }
  const std::string& hub_name = adapter.base.hub_name;
  const size_t at = hub_name.find('@');
  const auto whole_alpha = static_cast<int64_t>(std::clamp(first.alpha, -1e9, 1e9));
  return {
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path",
       at == hub_name.npos ? adapter.base.folder : hub_name.substr(0, at)},
      {"revision", at == hub_name.npos ? OrderedJson() : OrderedJson(hub_name.substr(at + 1))},
      {"inference_mode", true},
      {"r", first.rank},
      {"lora_alpha", static_cast<double>(whole_alpha) == first.alpha ? OrderedJson(whole_alpha)
                                                                     : OrderedJson(first.alpha)},
      // peft has no dropout for bare weights, and refuses to load them with any.
      {"lora_dropout", parameters.empty() ? adapter.dropout : 0},
      {"use_rslora", adapter.rank_stabilized},
      {"bias", "none"},
      {"rank_pattern", ranks},
      {"alpha_pattern", alphas},
      {"target_parameters", parameters.empty() ? OrderedJson() : OrderedJson(parameters)}};
}

/// A and B of one module. Those of experts are joined as peft_reader.cpp takes them apart.
std::array<Tensor, 2> matrices_of(const Checkpoint& source, const Target& target) {
  const Module& module = *target.module;
  const int64_t experts = target.pair->of_experts() ? source.info().model.mixture.experts : 1;
  const int64_t rank = target.pair->rank;
  const Tensor a = Tensor::on_host(DType::f32, {experts * rank, module.shape().cols});
  const Tensor b = Tensor::on_host(DType::f32, {module.shape().rows, experts * rank});
  for (int64_t e = 0; e < experts; ++e) {
    copy_on_host(
        read_whole(source, of_expert(module.outputs.front().name, e).append(kAdapterInputSuffix)),
        a.slice_rows(e * rank, rank));
    std::vector<Tensor> outputs;
    outputs.reserve(module.outputs.size());
    for (const LogicalTensor& output : module.outputs)
      outputs.push_back(read_whole(source, of_expert(output.name, e).append(kAdapterOutputSuffix)));
    for (int64_t row = 0; const auto& [output, place] : module.row_places()) {
      auto* values = b.data<float>(row++);
      for (int64_t k = 0; k < rank; ++k)
        values[k * experts + e] = outputs[output].data<float>(place)[k];
    }
  }
  return {a, b};
}

/// The experts' weights have one owner, which peft wraps twice if both are adapted.
std::string stored_name(const std::vector<Target>& targets, size_t index) {
  const auto owner = [&](size_t at) {
    const Module& module = *targets[at].module;
    return module.kind == Module::Kind::experts ? module.name.substr(0, module.name.rfind('.'))
                                                : module.name;
  };
  const bool is_inner = index + 1 < targets.size() && owner(index + 1) == owner(index);
  return owner(index) + (is_inner ? ".base_layer" : "");
}

void write_matrices(const Checkpoint& source, const std::vector<Target>& targets,
                    const std::string& body, DType dtype, const Path& file) {
  std::vector<SafetensorsEntry> entries;
  std::vector<Tensor> matrices;
  for (size_t index = 0; index < targets.size(); ++index) {
    for (char letter = 'A'; const Tensor& wide : matrices_of(source, targets[index])) {
      entries.push_back({fmt::format("{}{}{}.lora_{}.weight", kTensorPrefix, body,
                                     stored_name(targets, index), letter++),
                         dtype,
                         {wide.rows(), wide.cols()}});
      copy_on_host(wide, matrices.emplace_back(Tensor::on_host(dtype, wide.shape())));
    }
  }
  const uint64_t fingerprint = source.info().model.adapter.value().base.fingerprint;
  SafetensorsWriter writer(
      file, entries,
      {{"format", "pt"}, {std::string(kFingerprintKey), fmt::format("{:016x}", fingerprint)}});
  for (const Tensor& matrix : matrices) writer.append(matrix);
  writer.finish();
}

}  // namespace

void write(const Checkpoint& source, const CheckpointInfo& info, const Path& folder,
           const ConvertOptions& options, const Log& log) {
  const AdapterSpec& adapter = info.model.adapter.value();
  const hugging_face::ModelConfig config = base_config(info);
  const std::vector<Module> modules = modules_of(info.model, config.family);
  const std::vector<Target> targets = targets_among(modules, adapter);
  // AutoModelForCausalLM takes some wrappers apart, and keeps the others whole.
  const bool wrapped = config.wrapper != nullptr && !config.wrapper->carries_beside_text;
  const std::string body(wrapped ? "model.language_model." : config.family->body_prefix);

  write_matrices(source, targets, body, options.dtype.value_or(DType::f32), folder / kWeightsName);
  hugging_face::write_tokenizer(info, config, folder, log);
  if (info.chat_template) write_template_copy(*info.chat_template, folder);
  OrderedJson json = options_json(adapter, targets, body);
  json["target_modules"] =
      module_names(modules, targets, body, !wrapped && !info.model.has_experts());
  json["fan_in_fan_out"] = config.family->transposes_layers;
  write_durably(folder / kAdapterConfigName, json_text(json, JsonSpacing::lines) + '\n');
  if (format_of(adapter.base.folder) != CheckpointFormat::hugging_face) {
    log.warn("peft cannot load the base {}; convert that with --to hf, and give peft the result",
             adapter.base.folder);
  }
}

}  // namespace bevatron::peft
