#include "formats/hugging_face/tensors.h"

#include <algorithm>

#include "models/vision/tensors.h"

namespace bevatron::hugging_face {
namespace {

std::pair<std::string, Family::Form> their_name(std::string_view ours, const Family& family) {
  if (ours == "output.weight") return {std::string(family.output_name), Family::Form::stacked};
  std::string name(family.body_prefix);
  if (const auto within = split_layer_name(ours, "layers.")) {
    name += fmt::format("{}{}.", family.layer_prefix, within->layer);
    ours = within->rest;
  }
  const std::string_view module = ours.substr(0, ours.rfind('.'));
  const auto known = std::ranges::find_if(family.names, [&](const Family::Name& each) {
    return each.ours == ours || each.ours == module;
  });
  require(known != family.names.end(), "a tensor has no name in transformers");
  return {name.append(known->theirs).append(ours.substr(known->ours.size())), known->form};
}

/// Deals the rows of its segments, which have `heads` heads each, into the order of Form::by_head.
void interleave_heads(ForeignTensor& tensor, int64_t heads) {
  std::vector<ForeignTensor::Segment> segments;
  for (int64_t head = 0; head < heads; ++head) {
    for (const auto& [name, area] : tensor.segments) {
      const int64_t rows = area.shape.rows / heads;
      segments.push_back({name, {head * rows, 0, {rows, area.shape.cols}}});
    }
  }
  tensor.segments = std::move(segments);
}

}  // namespace

std::vector<ForeignTensor> model_tensors(const ModelConfig& config) {
  std::vector<ForeignTensor> tensors;
  std::vector<Family::Form> forms;
  for (const auto& [ours, shape] : logical_tensors(config.model)) {
    if (is_vision_tensor(ours)) continue;
    const auto [name, form] = their_name(ours, *config.family);
    auto tensor = std::ranges::find(tensors.rbegin(), tensors.rend(), name, &ForeignTensor::name);
    if (tensor == tensors.rend()) {
      const bool vector = shape.cols == 1 && form != Family::Form::convolution;
      const bool transposed =
          config.family->transposes_layers && ours.starts_with("layers.") && !vector;
      tensors.push_back({.name = name, .vector = vector, .transposed = transposed});
      forms.push_back(form);
      tensor = tensors.rbegin();
    }
    tensor->stack(ours, {0, 0, shape});
  }
  for (size_t index = 0; index < tensors.size(); ++index) {
    ForeignTensor& tensor = tensors[index];
    if (forms[index] == Family::Form::by_head) interleave_heads(tensor, config.model.heads);
    if (forms[index] == Family::Form::convolution)
      tensor.dims = {tensor.shape.rows, 1, tensor.shape.cols};
  }
  return tensors;
}

}  // namespace bevatron::hugging_face
