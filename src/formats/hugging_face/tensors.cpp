#include "formats/hugging_face/tensors.h"

#include <algorithm>
#include <array>

#include "models/vision/tensors.h"

namespace bevatron::hugging_face {
namespace {

std::string their_name(std::string_view ours, const Family& family) {
  if (ours == "output.weight") return std::string(kOutputName);
  std::string name(family.body_prefix);
  if (const auto within = split_layer_name(ours, "layers.")) {
    name += fmt::format("{}{}.", family.layer_prefix, within->layer);
    ours = within->rest;
  }
  const size_t dot = ours.rfind('.');
  const auto module = std::ranges::find(family.names, ours.substr(0, dot), &Family::Name::ours);
  require(module != family.names.end(), "a tensor has no name in transformers");
  return name.append(module->theirs).append(ours.substr(dot));
}

}  // namespace

std::vector<ForeignTensor> model_tensors(const ModelConfig& config) {
  std::vector<ForeignTensor> tensors;
  for (const auto& [ours, shape] : logical_tensors(config.model)) {
    if (is_vision_tensor(ours)) continue;
    const std::string name = their_name(ours, *config.family);
    auto tensor = std::ranges::find(tensors.rbegin(), tensors.rend(), name, &ForeignTensor::name);
    if (tensor == tensors.rend()) {
      const bool vector = ours.ends_with(".bias") || ours.ends_with("norm.weight");
      const bool transposed =
          config.family->transposes_layers && ours.starts_with("layers.") && !vector;
      tensors.push_back({.name = name, .vector = vector, .transposed = transposed});
      tensor = tensors.rbegin();
    }
    tensor->stack(ours, {0, 0, shape});
  }
  return tensors;
}

}  // namespace bevatron::hugging_face
