#include <nlohmann/json.hpp>

#include "formats/hugging_face/expert_keys.h"

namespace bevatron::hugging_face {

Family mixtral() {
  const LlamaDefaults defaults{.ffn_hidden = 14336,
                               .kv_groups = 8,
                               .max_positions = 131072,
                               .norm_epsilon = 1e-5,
                               .rotary = {.base = 1e6}};
  const auto read = [](const JsonField& config, ModelSpec& model) {
    model.attention_window = window_size(config, 0);
  };
  Family family = mixture_like("mixtral", "MixtralForCausalLM", defaults,
                               {.count_alias = "num_experts"}, {read, write_window_size});
  family.has_router_jitter = true;
  family.name({"mlp.router", "block_sparse_moe.gate"});
  family.name({"mlp.experts.*.gate", "block_sparse_moe.experts.*.w1"});
  family.name({"mlp.experts.*.up", "block_sparse_moe.experts.*.w3"});
  family.name({"mlp.experts.*.down", "block_sparse_moe.experts.*.w2"});
  family.other_names = {{"mlp.router", "mlp.gate"},
                        {"mlp.experts.*.gate", "mlp.experts.*.w1"},
                        {"mlp.experts.*.up", "mlp.experts.*.w3"},
                        {"mlp.experts.*.down", "mlp.experts.*.w2"}};
  for (const auto& fused : {fused_expert_names("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
                            fused_expert_names("block_sparse_moe.experts.gate_up_proj",
                                               "block_sparse_moe.experts.down_proj")}) {
    family.other_names.insert(family.other_names.end(), fused.begin(), fused.end());
  }
  family.suits = [](const ModelSpec& model) { return model.has_experts(); };
  return family;
}

}  // namespace bevatron::hugging_face
