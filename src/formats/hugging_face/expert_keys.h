#pragma once

#include "formats/hugging_face/llama_like.h"

// The parts that the families with mixtures of experts share.

namespace bevatron::hugging_face {

/// How a family's config.json describes its experts, with the defaults of its class.
struct ExpertKeys {
  const char* count_key = "num_local_experts";
  const char* count_alias = nullptr;
  int64_t count = 8;
  int64_t chosen = 2;
  /// Of moe_intermediate_size. With 0, intermediate_size is that of an expert.
  int64_t width = 0;
  std::optional<bool> normalizes;  ///< Of norm_topk_prob, without which a router always does.
  std::optional<double> balancing_coefficient = 0.001;
};

/// As llama_like. The model that `own` reads into has experts in every layer and a softmax router.
/// The router is named mlp.gate, and the experts' names are left to the caller.
Family mixture_like(std::string_view model_type, std::string_view class_name,
                    const LlamaDefaults& defaults, const ExpertKeys& keys, const OwnKeys& own);

/// Experts one by one under `mlp.experts`, or there fused. Either is read, and an export has the
/// first unless `usually_fused` or its source had the other.
void name_experts(Family& family, bool usually_fused = false);
/// The names of fused experts.
std::vector<Family::Name> fused_expert_names(std::string_view gate_and_up, std::string_view down);

/// Null, unlike an absent key, means false.
bool flag_or_null(const JsonField& config, std::string_view key, bool fallback);

/// decoder_sparse_step and mlp_only_layers, as in Qwen.
void read_sparse_layers(const JsonField& config, ModelSpec& model);
void write_sparse_layers(const ModelSpec& model, OrderedJson& config);

/// Qwen's shared expert, which has a gate. A model without any gets one of zeros.
void add_gated_shared_expert(Family& family, int64_t default_width);

/// The defaults of a family with DeepSeek's mixture.
struct BiasedRouterKeys {
  int64_t dense_layers = 0;
  int64_t groups = 1;
  int64_t chosen_groups = 1;
  double scale = 1;
};

/// Sigmoid scores with a bias and groups, shared experts, dense first layers and drafting last
/// ones.
void add_biased_router(Family& family, const BiasedRouterKeys& keys);

}  // namespace bevatron::hugging_face
