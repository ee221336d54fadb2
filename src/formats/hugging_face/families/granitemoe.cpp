#include <nlohmann/json.hpp>

#include "formats/hugging_face/expert_keys.h"
#include "formats/hugging_face/families/granite.h"

namespace bevatron::hugging_face {

Family granitemoe() {
  Family family =
      mixture_like("granitemoe", "GraniteMoeForCausalLM", {}, {}, {read_granite, write_granite});
  family.name({"mlp.router", "block_sparse_moe.router.layer"});
  for (const Family::Name& name : fused_expert_names("block_sparse_moe.input_linear.weight",
                                                     "block_sparse_moe.output_linear.weight")) {
    family.name(name);
  }
  family.other_names = fused_expert_names("block_sparse_moe.experts.gate_up_proj",
                                          "block_sparse_moe.experts.down_proj");
  family.other_names.push_back({"mlp.router", "block_sparse_moe.router"});
  family.suits = [](const ModelSpec& model) {
    return model.has_experts() &&
           (has_multipliers(model) || (model.has_output_bias() && !model.linear_bias));
  };
  return family;
}

}  // namespace bevatron::hugging_face
