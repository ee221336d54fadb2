#include "formats/gguf/tensors.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "tensor/host.h"

namespace bevatron::gguf {
namespace {

using Edit = std::function<void(const Tensor&)>;

/// Modules that share a name of theirs are stacked, in the order of logical_tensors().
constexpr std::pair<std::string_view, std::string_view> kGraphNames[] = {
    {"embedding.words", "token_embd"},
    {"embedding.positions", "position_embd"},
    {"final_norm", "output_norm"},
    {"output", "output"},
    {"attention_norm", "attn_norm"},
    {"attention.query", "attn_q"},
    {"attention.gate", "attn_q"},
    {"attention.key", "attn_k"},
    {"attention.value", "attn_v"},
    {"attention.query_norm", "attn_q_norm"},
    {"attention.key_norm", "attn_k_norm"},
    {"attention.output", "attn_output"},
    {"attention_output_norm", "post_attention_norm"},
    {"delta_net.query", "attn_qkv"},
    {"delta_net.key", "attn_qkv"},
    {"delta_net.value", "attn_qkv"},
    {"delta_net.gate", "attn_gate"},
    {"delta_net.beta", "ssm_beta"},
    {"delta_net.alpha", "ssm_alpha"},
    {"delta_net.query_conv", "ssm_conv1d"},
    {"delta_net.key_conv", "ssm_conv1d"},
    {"delta_net.value_conv", "ssm_conv1d"},
    {"delta_net.decay", "ssm_dt"},
    {"delta_net.norm", "ssm_norm"},
    {"delta_net.output", "ssm_out"},
    {"mlp_norm", "ffn_norm"},
    {"mlp.gate", "ffn_gate"},
    {"mlp.up", "ffn_up"},
    {"mlp.down", "ffn_down"},
    {"mlp_output_norm", "post_ffw_norm"},
    {"mlp.router", "ffn_gate_inp"},
    {"mlp.experts.gate", "ffn_gate_exps"},
    {"mlp.experts.up", "ffn_up_exps"},
    {"mlp.experts.down", "ffn_down_exps"},
    {"mlp.shared.gate", "ffn_gate_shexp"},
    {"mlp.shared.up", "ffn_up_shexp"},
    {"mlp.shared.down", "ffn_down_shexp"},
    {"mlp.shared_gate", "ffn_gate_inp_shexp"},
};

/// One of our names, taken apart.
struct Place {
  std::string block;   ///< "blk.N.", or empty.
  std::string module;  ///< Without an expert's number.
  std::string kind;    ///< ".weight" or ".bias".

  explicit Place(std::string_view name) {
    if (const auto within = split_layer_name(name, "layers.")) {
      block = fmt::format("blk.{}.", within->layer);
      name = within->rest;
    }
    const auto expert = split_layer_name(name, "mlp.experts.");
    module = expert ? fmt::format("mlp.experts.{}", expert->rest) : name;
    kind = module.substr(module.rfind('.'));
    module.resize(module.size() - kind.size());
  }

  bool is(std::initializer_list<std::string_view> modules) const {
    return std::ranges::count(modules, module) > 0;
  }
};

std::string graph_name(const Place& place, const ModelSpec& model) {
  if (place.is({"delta_net.decay"}) && place.kind == ".weight") return place.block + "ssm_a";
  const auto* known = std::ranges::find(kGraphNames, place.module,
                                        &std::pair<std::string_view, std::string_view>::first);
  require(known != std::end(kGraphNames), "a tensor has no name in GGUF");
  std::string_view name = known->second;
  if (model.attention_gate && place.is({"mlp_norm"})) name = "post_attention_norm";
  if (model.positions == PositionKind::learned &&
      place.is({"attention.query", "attention.key", "attention.value"})) {
    name = "attn_qkv";
  }
  return fmt::format("{}{}{}", place.block, name, place.kind);
}

/// Makes groups of `count` consecutive items take turns: the first of each, then the second.
int64_t item_in_turn(int64_t place, int64_t groups, int64_t count) {
  return place % groups * count + place / groups;
}

/// In each run of `period` rows, sorts `units` equal parts of the first `length` by item_in_turn.
Edit rows_in_turn(int64_t period, int64_t length, int64_t units, int64_t groups) {
  return [=](const Tensor& values) {
    const Tensor before = Tensor::on_host(DType::f32, {length, values.cols()});
    const int64_t rows = length / units;
    for (int64_t first = 0; first < values.rows(); first += period) {
      copy_on_host(values.slice_rows(first, length), before);
      for (int64_t unit = 0; unit < units; ++unit) {
        copy_on_host(before.slice_rows(item_in_turn(unit, groups, units / groups) * rows, rows),
                     values.slice_rows(first + unit * rows, rows));
      }
    }
  };
}

Edit each_value(std::function<double(double)> change) {
  return [change = std::move(change)](const Tensor& values) {
    for (float& value : values.values<float>()) value = static_cast<float>(change(value));
  };
}

/// `edit` on the rows from `first` on that one of ours has in a stack.
Edit on_rows(int64_t first, int64_t count, Edit edit) {
  return [=, edit = std::move(edit)](const Tensor& all) { edit(all.slice_rows(first, count)); };
}

/// Our value heads lie by key head, and llama.cpp's repeat the key heads in turn.
Edit value_heads_in_turn(const Place& place, Shape shape, const DeltaNetShape& heads) {
  if (heads.key_heads == heads.value_heads) return {};
  if (place.is({"delta_net.value", "delta_net.gate", "delta_net.beta", "delta_net.alpha",
                "delta_net.value_conv", "delta_net.decay"})) {
    return rows_in_turn(shape.rows, shape.rows, heads.value_heads, heads.key_heads);
  }
  if (!place.is({"delta_net.output"})) return {};
  const Edit by_row =
      rows_in_turn(heads.value_heads, heads.value_heads, heads.value_heads, heads.key_heads);
  return [=](const Tensor& values) {
    by_row(values.reshape({values.rows() * heads.value_heads, heads.value_size}));
  };
}

std::vector<Edit> edits_of(const Place& place, Shape shape, const ModelSpec& model,
                           const Architecture& architecture) {
  std::vector<Edit> edits;
  if (model.norm.zero_centered && place.module.ends_with("_norm") && place.kind == ".weight")
    edits.push_back(each_value([](double gain) { return gain + 1; }));
  const double factor = query_factor(model, architecture);
  if (std::abs(factor - 1) > 1e-7 &&
      place.is({model.qk_norm ? "attention.query_norm" : "attention.query"})) {
    edits.push_back(each_value([=](double value) { return value * factor; }));
  }
  // Scores are sums over channels, so they stay as they were if queries and keys both move.
  if (model.positions == PositionKind::rotary &&
      model.rotary.interleaved != architecture.interleaves_pairs &&
      place.is(
          {"attention.query", "attention.key", "attention.query_norm", "attention.key_norm"})) {
    const int64_t channels = model.rotary.channels(model.head_size);
    edits.push_back(rows_in_turn(model.head_size, channels, channels,
                                 architecture.interleaves_pairs ? 2 : channels / 2));
  }
  if (place.is({"delta_net.decay"}) && place.kind == ".weight")
    edits.push_back(each_value([](double log_rate) { return -std::exp(log_rate); }));
  if (Edit edit = value_heads_in_turn(place, shape, model.delta_net))
    edits.push_back(std::move(edit));
  return edits;
}

/// What llama.cpp divides each pair's frequency by.
GraphTensor frequency_divisors(const ModelSpec& model, const Llama3Scaling& scaling) {
  GraphTensor tensor{.rows = {.name = "rope_freqs.weight", .vector = true}, .is_exact = true};
  tensor.rows.stack("", {0, 0, {model.head_size / 2, 1}});
  tensor.edits.emplace_back([=, base = model.rotary.base](const Tensor& values) {
    for (int64_t pair = 0; pair < values.rows(); ++pair) {
      const double frequency =
          std::pow(base, -static_cast<double>(pair) / static_cast<double>(values.rows()));
      set_element(values, pair, 0, frequency / stretched_frequency(scaling, frequency));
    }
  });
  return tensor;
}

}  // namespace

std::vector<GraphTensor> graph_tensors(const ModelSpec& model, const Architecture& architecture) {
  std::vector<GraphTensor> tensors;
  std::map<std::string, size_t> indices;
  for (const auto& [ours, shape] : logical_tensors(model)) {
    const Place place(ours);
    const std::string name = graph_name(place, model);
    const auto [index, is_new] = indices.emplace(name, tensors.size());
    if (is_new) tensors.push_back({.rows = {.name = name, .vector = shape.cols == 1}});
    GraphTensor& tensor = tensors[index->second];
    for (Edit& edit : edits_of(place, shape, model, architecture))
      tensor.edits.push_back(on_rows(tensor.rows.shape.rows, shape.rows, std::move(edit)));
    tensor.rows.stack(ours, {0, 0, shape});

    tensor.is_exact = tensor.rows.vector || place.module.ends_with("_conv") ||
                      place.is({"embedding.positions", "mlp.router", "mlp.shared_gate"});
    if (place.module.starts_with("mlp.experts."))
      tensor.rows.dims = {model.mixture.experts, shape.rows, shape.cols};
    if (place.is({"mlp.shared_gate"})) tensor.rows.dims = {shape.cols};
    if (place.is({"attention.gate"}))  // Each head's gate follows its query.
      tensor.edits.push_back(rows_in_turn(2 * shape.rows, 2 * shape.rows, 2 * model.heads, 2));
  }
  if (model.tied_output && architecture.needs_output) {
    GraphTensor output = tensors.front();
    output.rows.name = "output.weight";
    tensors.push_back(std::move(output));
  }
  if (const auto& scaling = model.rotary.llama3; scaling && model.positions == PositionKind::rotary)
    tensors.push_back(frequency_divisors(model, *scaling));
  return tensors;
}

}  // namespace bevatron::gguf
