#include "formats/hugging_face/training_keys.h"

#include "formats/hugging_face/kept_config.h"

namespace bevatron::hugging_face {

UnmatchedTraining unmatched_training(const Heritage& heritage) {
  const std::optional<JsonField> config = source_settings(heritage, /*decoder_only=*/true);
  const Family* family = config ? find_family(config->get<std::string>("model_type", "")) : nullptr;
  UnmatchedTraining wanted;
  if (!config || family == nullptr) return wanted;
  if (family->balancing_coefficient && config->get("output_router_logits", false)) {
    wanted.pooled_loss = config->get("router_aux_loss_coef", *family->balancing_coefficient);
  }
  if (family->has_router_jitter) wanted.jitter = config->get("router_jitter_noise", 0.0);
  return wanted;
}

}  // namespace bevatron::hugging_face
