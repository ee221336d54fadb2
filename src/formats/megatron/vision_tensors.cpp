#include <algorithm>
#include <array>

#include "formats/megatron/vision.h"
#include "models/vision/tensors.h"

namespace bevatron::megatron {
namespace {

enum class Share { whole, rows, cols, head_rows, head_cols, qkv, in_qkv };

/// "weight" or "bias" follows `theirs`, unless that ends in '!' and so is a bare parameter.
struct Module {
  std::string_view ours;
  std::string_view theirs;
  Share share = Share::whole;
  std::string_view in_internvit;  ///< Its norms are modules of their own.
};

constexpr auto kModules = std::to_array<Module>({
    {"patches", "conv1."},
    {"class_token", "class_token!"},
    {"positions", "position_embeddings."},
    {"input_norm", "ln_pre."},
    {"attention_norm", "self_attention.linear_qkv.layer_norm_", Share::whole, "input_layernorm."},
    {"attention.query", "self_attention.linear_qkv.", Share::qkv},
    {"attention.key", "", Share::in_qkv},
    {"attention.value", "", Share::in_qkv},
    {"attention.query_norm", "self_attention.q_layernorm.", Share::head_rows},
    {"attention.key_norm", "self_attention.k_layernorm.", Share::head_rows},
    {"attention.output", "self_attention.linear_proj.", Share::head_cols},
    {"attention_scale", "ls1!"},
    {"mlp_norm", "mlp.linear_fc1.layer_norm_", Share::whole, "pre_mlp_layernorm."},
    {"mlp.up", "mlp.linear_fc1.", Share::rows},
    {"mlp.down", "mlp.linear_fc2.", Share::cols},
    {"mlp_scale", "ls2!"},
    {"final_norm", "ln_post."},
    {"projector.norm", "vision_projection.encoder.linear_fc1.layer_norm_"},
    {"projector.up", "vision_projection.encoder.linear_fc1.", Share::rows},
    {"projector.down", "vision_projection.encoder.linear_fc2.", Share::cols},
});

class RankShare {
 public:
  RankShare(const TowerConfig& tower, int64_t tp, int64_t tp_rank, int64_t rank_heads)
      : tower_(tower),
        tp_(tp),
        tp_rank_(tp_rank),
        first_head_(std::min(tp_rank * rank_heads, tower.heads)),
        real_heads_(std::min(rank_heads, tower.heads - first_head_)),
        padding_((rank_heads - real_heads_) * tower.head_size) {}

  /// Nothing for a tensor that is part of another's.
  std::optional<Parameter> of(const LogicalTensor& logical) const {
    std::string_view ours = logical.name;
    std::string name;
    if (ours.starts_with(kTowerPrefix)) {
      ours.remove_prefix(kTowerPrefix.size());
      name = kVisionPrefix;
    }
    if (const auto within = split_layer_name(ours, "layers.")) {
      name += fmt::format("{}{}.", kLayerPrefix, within->layer);
      ours = within->rest;
    }
    const size_t dot = ours.rfind('.');
    const auto* module = std::ranges::find(kModules, ours.substr(0, dot), &Module::ours);
    require(module != kModules.end(), "a tensor has no name in Megatron");
    if (module->share == Share::in_qkv) return std::nullopt;
    const bool apart = tower_.kind == TowerKind::internvit && !module->in_internvit.empty();
    name += apart ? module->in_internvit : module->theirs;
    if (name.ends_with('!')) {
      name.pop_back();
    } else {
      name += ours.substr(dot + 1);
    }

    Parameter parameter{{name, is_vector(logical.name)}};
    const bool by_columns = module->share == Share::cols || module->share == Share::head_cols;
    const Share share = by_columns && parameter.tensor.vector ? Share::whole : module->share;
    fill(parameter.tensor, logical, share);
    parameter.duplicate = share == Share::whole && tp_rank_ > 0;
    if (ours == "patches.weight") {
      parameter.tensor.dims = {tower_.hidden, 3, tower_.patch, tower_.patch};
    } else if (ours == "class_token.weight") {
      parameter.tensor.dims = {1, 1, tower_.hidden};
    }
    return parameter;
  }

 private:
  void fill(ForeignTensor& tensor, const LogicalTensor& logical, Share share) const {
    const auto& [name, shape] = logical;
    const int64_t head = tower_.head_size;
    switch (share) {
      case Share::rows:
        return tensor.stack(name, {tp_rank_ * shape.rows / tp_, 0, {shape.rows / tp_, shape.cols}});
      case Share::cols:
        return tensor.stack(name, {0, tp_rank_ * shape.cols / tp_, {shape.rows, shape.cols / tp_}});
      case Share::head_rows:
        tensor.stack(name, {first_head_ * head, 0, {real_heads_ * head}});
        return tensor.pad(padding_);
      case Share::head_cols:
        tensor.stack(name, {0, first_head_ * head, {shape.rows, real_heads_ * head}});
        tensor.shape.cols += padding_;
        return;
      case Share::qkv: return fill_qkv(tensor, logical);
      default: return tensor.stack(name, {0, 0, shape});
    }
  }

  /// Query, key and value of each head in turn.
  void fill_qkv(ForeignTensor& tensor, const LogicalTensor& query) const {
    constexpr std::string_view kQuery = "query";
    const Shape block{tower_.head_size, query.shape.cols};
    tensor.shape.cols = block.cols;
    for (int64_t head = first_head_; head < first_head_ + real_heads_; ++head) {
      for (const char* part : {"query", "key", "value"}) {
        tensor.stack(std::string(query.name).replace(query.name.rfind(kQuery), kQuery.size(), part),
                     {head * block.rows, 0, block});
      }
    }
    tensor.pad(3 * padding_);
  }

  const TowerConfig& tower_;
  int64_t tp_;
  int64_t tp_rank_;
  int64_t first_head_;
  int64_t real_heads_;
  int64_t padding_;  ///< The channels of this rank's other heads.
};

}  // namespace

std::vector<Parameter> vision_parameters(const ModelSpec& model, int64_t tp, int64_t tp_rank,
                                         int64_t rank_heads) {
  const VisionConfig& vision = model.vision.value();
  const RankShare share(vision.tower, tp, tp_rank, rank_heads);
  std::vector<Parameter> parameters;
  for (const LogicalTensor& tensor : vision_tensors(vision, model.hidden)) {
    if (auto parameter = share.of(tensor)) parameters.push_back(std::move(*parameter));
  }
  return parameters;
}

void add_found_vision(std::vector<Parameter>& parameters, const ModelSpec& model,
                      const ModelSlice& slice, const FoundTensors& found) {
  if (!model.vision) return;
  const int64_t channels =
      found.at(fmt::format("{}{}0.self_attention.linear_proj.weight", kVisionPrefix, kLayerPrefix))
          .shape()
          .cols;
  const int64_t rank_heads = channels / model.vision->tower.head_size;
  for (Parameter& parameter :
       vision_parameters(model, slice.grid.tp, slice.tp_rank(), rank_heads)) {
    parameter.duplicate |= slice.rank >= slice.grid.tp;
    parameter.tensor.name = core_name(parameter.tensor.name);
    parameters.push_back(std::move(parameter));
  }
}

}  // namespace bevatron::megatron
