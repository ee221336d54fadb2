#include "models/latent_options.h"

#include <cmath>

namespace bevatron {

std::vector<SetOption> latent_options(const ModelSpec& model) {
  if (!model.latent) return {};
  const LatentShape& shape = *model.latent;
  std::vector<SetOption> options;
  const auto add = [&](const char* key, const char* flag, const auto& value) {
    options.push_back({{key, flag}, fmt::format("{}", value)});
  };
  add("latent", "--multi-latent-attention", "");
  if (shape.query_rank > 0) add("query_rank", "--q-lora-rank", shape.query_rank);
  add("key_value_rank", "--kv-lora-rank", shape.key_value_rank);
  add("plain_size", "--qk-head-dim", shape.plain_size);
  add("rotary_size", "--qk-pos-emb-head-dim", shape.rotary_size);
  add("value_size", "--v-head-dim", shape.value_size);
  if (shape.normed) add("latent_norms", "--qk-layernorm", "");
  if (shape.norm_epsilon) add("latent_epsilon", "--latent-norm-epsilon", *shape.norm_epsilon);
  return options;
}

std::vector<SetOption> look_ahead_options(const ModelSpec& model) {
  const LookAhead& ahead = model.look_ahead;
  if (ahead.depths == 0) return {};
  std::vector<SetOption> options;
  const auto add = [&](const char* key, const char* flag, const auto& value) {
    options.push_back(
        {{.key = key, .flag = flag, .only_in_training = true}, fmt::format("{}", value)});
  };
  add("look_ahead", "--mtp-num-layers", ahead.depths);
  add("look_ahead_factor", "--mtp-loss-scaling-factor", ahead.loss_factor);
  if (ahead.repeated) add("look_ahead_repeated", "--mtp-use-repeated-layer", "");
  if (ahead.detached) add("look_ahead_detached", "--mtp-detach-heads", "");
  return options;
}

std::vector<std::string> latent_faults(const ModelSpec& model) {
  if (!model.latent) return {};
  const LatentShape& shape = *model.latent;
  std::vector<std::string> faults;
  for (const auto& [flag, size, least, most] :
       {std::tuple{"--q-lora-rank", shape.query_rank, 0, 1 << 18},
        std::tuple{"--kv-lora-rank", shape.key_value_rank, 1, 1 << 14},
        std::tuple{"--qk-head-dim", shape.plain_size, 1, 1 << 13},
        std::tuple{"--qk-pos-emb-head-dim", shape.rotary_size, 2, 1 << 13},
        std::tuple{"--v-head-dim", shape.value_size, 1, 1 << 14}}) {
    if (size >= least && size <= most) continue;
    faults.push_back(
        fmt::format("{} is {}, but it must be from {} to {}", flag, size, least, most));
  }
  if (!faults.empty()) return faults;
  if (shape.rotary_size % 2 != 0) {
    faults.push_back(fmt::format(
        "--qk-pos-emb-head-dim is {}, but it must be even, as its channels turn in pairs",
        shape.rotary_size));
  }
  if (const double epsilon = shape.norm_epsilon.value_or(1);
      !std::isfinite(epsilon) || epsilon <= 0)
    faults.push_back(fmt::format("--latent-norm-epsilon is {}, but it must be above 0", epsilon));
  if (model.head_size != shape.plain_size + shape.rotary_size) {
    faults.push_back(
        fmt::format("the head size {} is not --qk-head-dim {} plus --qk-pos-emb-head-dim {}",
                    model.head_size, shape.plain_size, shape.rotary_size));
  }
  for (const auto& [present, what] :
       {std::pair{model.kv_groups != model.heads, "--num-query-groups"},
        std::pair{model.qk_norm, "a norm for each head's query and key"},
        std::pair{model.wide_qk_norm, "--qk-norm-across-heads"},
        std::pair{model.gainless_qk_norm, "--qk-l2-norm"},
        std::pair{model.attention_gate, "--attention-output-gate"},
        std::pair{model.softmax != SoftmaxKind::vanilla, "--softmax-type"}}) {
    if (present)
      faults.push_back(
          fmt::format("--multi-latent-attention does not go with {}; remove one", what));
  }
  return faults;
}

std::vector<std::string> look_ahead_faults(const ModelSpec& model) {
  const LookAhead& ahead = model.look_ahead;
  if (ahead.depths == 0) return {};
  std::vector<std::string> faults;
  if (ahead.depths < 0 || ahead.depths > kMaxLookAhead) {
    faults.push_back(fmt::format("--mtp-num-layers is {}, but it must be from 0 to {}",
                                 ahead.depths, kMaxLookAhead));
  }
  if (!std::isfinite(ahead.loss_factor) || ahead.loss_factor < 0) {
    faults.push_back(fmt::format("--mtp-loss-scaling-factor is {}, but it must be 0 or more",
                                 ahead.loss_factor));
  }
  if (model.positions == PositionKind::learned)
    faults.emplace_back("--mtp-num-layers needs --position-embedding-type rope or none");
  if (model.retro || model.vision) {
    faults.push_back(fmt::format("{} cannot have --mtp-num-layers; give 0",
                                 model.retro ? "a Retro model" : "a model that reads images"));
  }
  return faults;
}

}  // namespace bevatron
