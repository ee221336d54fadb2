#include "config/imported_experts.h"

#include "formats/hugging_face/training_keys.h"

namespace bevatron {

void ask_about_imported_experts(const Flags& flags, const CheckpointInfo& saved,
                                Findings& findings) {
  const ModelSpec& model = saved.model;
  // A run has settled both already.
  if (!saved.heritage || saved.training || !model.has_experts()) return;
  const auto [pooled_loss, jitter] = hugging_face::unmatched_training(*saved.heritage);
  if (pooled_loss != 0 && !flags.has("--moe-aux-loss-coeff")) {
    findings.problem(
        "the config.json of {} has output_router_logits, for a balancing loss over all layers "
        "together, but here each layer has its own; add --moe-aux-loss-coeff {:.4g} for the same "
        "weight as router_aux_loss_coef {}, or --moe-aux-loss-coeff 0 for none",
        saved.folder.string(),
        pooled_loss * static_cast<double>(model.mixture.router.chosen) /
            static_cast<double>(model.expert_layers.size()),
        pooled_loss);
  }
  if (jitter > 0 && !flags.has("--moe-input-jitter-eps")) {
    findings.problem(
        "the config.json of {0} has router_jitter_noise {1}, for noise on the input of the router "
        "and the experts, but here only the router's gets any; add --moe-input-jitter-eps {1} for "
        "that, or --moe-input-jitter-eps 0 for none",
        saved.folder.string(), jitter);
  }
}

}  // namespace bevatron
