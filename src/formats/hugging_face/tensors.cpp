#include "formats/hugging_face/tensors.h"

#include <algorithm>
#include <unordered_map>

#include "models/vision/tensors.h"

namespace bevatron::hugging_face {
namespace {

constexpr std::string_view kExpertsPrefix = "mlp.experts.";

std::string with_expert(std::string_view pattern, int64_t expert) {
  std::string name(pattern);
  const size_t star = name.find('*');
  return star == name.npos ? name : name.replace(star, 1, std::to_string(expert));
}

/// The family's names, behind those that the folder has in their place.
std::vector<Family::Name> names_in_use(const ModelConfig& config) {
  std::vector<Family::Name> names;
  for (const Family::Name& name : config.family->other_names) {
    if (config.other_names.contains(std::string(name.theirs))) names.push_back(name);
  }
  names.insert(names.end(), config.family->names.begin(), config.family->names.end());
  return names;
}

std::pair<std::string, Family::Form> their_name(std::string_view ours, const Family& family,
                                                const std::vector<Family::Name>& names) {
  if (ours == "output.weight") return {std::string(family.output_name), Family::Form::stacked};
  std::string name(family.body_prefix);
  if (const auto within = split_layer_name(ours, "layers.")) {
    name += fmt::format("{}{}.", family.layer_prefix, within->layer);
    ours = within->rest;
  }
  const auto expert = split_layer_name(ours, kExpertsPrefix);
  const std::string pattern =
      expert ? fmt::format("{}*.{}", kExpertsPrefix, expert->rest) : std::string(ours);
  const std::string module = pattern.substr(0, pattern.rfind('.'));
  const auto known = std::ranges::find_if(
      names, [&](const Family::Name& each) { return each.ours == pattern || each.ours == module; });
  require(known != names.end(), "a tensor has no name in transformers");
  name += with_expert(known->theirs, expert ? expert->layer : 0);
  return {name + pattern.substr(known->ours.size()), known->form};
}

/// A projection from one channel has one column too, but stays a matrix.
bool is_stored_flat(std::string_view ours, Shape shape) {
  return shape.cols == 1 && !ours.ends_with(".down.weight") && !ours.ends_with("_up.weight");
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

/// For a tensor that has all of its segments.
void give_form(ForeignTensor& tensor, Family::Form form, const ModelSpec& model) {
  const auto [rows, cols] = tensor.shape;
  const int64_t experts = model.mixture.experts;
  switch (form) {
    case Family::Form::stacked: return;
    case Family::Form::by_head: return interleave_heads(tensor, model.heads);
    case Family::Form::convolution: tensor.dims = {rows, 1, cols}; return;
    case Family::Form::fused: tensor.dims = {experts, rows / experts, cols}; return;
    case Family::Form::turned:
      tensor.turned_matrices = experts;
      tensor.dims = {experts, cols, rows / experts};
      if (tensor.segments.front().name.ends_with(".bias")) tensor.dims = {experts, rows / experts};
  }
}

}  // namespace

std::vector<ForeignTensor> model_tensors(const ModelConfig& config) {
  const std::vector<Family::Name> names = names_in_use(config);
  std::vector<ForeignTensor> tensors;
  std::vector<Family::Form> forms;
  std::unordered_map<std::string, size_t> places;
  for (const auto& [ours, shape] : logical_tensors(config.model)) {
    if (is_vision_tensor(ours)) continue;
    const auto [name, form] = their_name(ours, *config.family, names);
    const auto [place, is_new] = places.emplace(name, tensors.size());
    if (is_new) {
      const bool vector = is_stored_flat(ours, shape) && form != Family::Form::convolution;
      const bool transposed =
          config.family->transposes_layers && ours.starts_with("layers.") && !vector;
      tensors.push_back({.name = name, .vector = vector, .transposed = transposed});
      forms.push_back(form);
    }
    tensors[place->second].stack(ours, {0, 0, shape});
  }
  for (size_t index = 0; index < tensors.size(); ++index) {
    give_form(tensors[index], forms[index], config.model);
  }
  return tensors;
}

std::set<std::string> other_names_among(const FoundTensors& found, const ModelConfig& config) {
  std::set<std::string> used;
  if (!config.model.has_experts()) return used;
  const Family& family = *config.family;
  for (const Family::Name& other : family.other_names) {
    const std::string name =
        fmt::format("{}{}{}.{}", family.body_prefix, family.layer_prefix,
                    config.model.expert_layers.numbers.front(), with_expert(other.theirs, 0));
    if (found.matrices.contains(name) || found.matrices.contains(name + ".weight")) {
      used.emplace(other.theirs);
    }
  }
  return used;
}

std::vector<ForeignTensor> empty_tensors(const ModelConfig& config) {
  const ModelSpec& model = config.model;
  const std::vector<Family::Name>& names = config.family->names;
  std::vector<ForeignTensor> tensors;
  for (const Family::Name& name : names) {
    if (model.mixture.shared_width > 0 || !name.ours.starts_with("mlp.shared")) continue;
    Shape shape{name.ours == "mlp.shared_gate" ? 1 : 0, model.hidden};
    if (name.ours.ends_with("down")) shape = {model.hidden, 0};
    for (const int64_t layer : model.expert_layers.numbers) {
      const std::string ours = fmt::format("layers.{}.{}.weight", layer, name.ours);
      tensors.push_back({.name = their_name(ours, *config.family, names).first});
      tensors.back().stack("", {0, 0, shape});
    }
  }
  return tensors;
}

}  // namespace bevatron::hugging_face
