#include "formats/hugging_face/expert_keys.h"

#include <nlohmann/json.hpp>

#include "formats/hugging_face/config_fields.h"

namespace bevatron::hugging_face {
namespace {

constexpr int64_t kMaxExpertWidth = 1 << 20;
constexpr int64_t kBiasedRouterSummands = 2;

/// A default past `most` is left to the checks of the whole model.
int64_t count_in(const JsonField& config, std::string_view key, int64_t fallback, int64_t least,
                 int64_t most) {
  const auto field = config.find(key);
  return field ? field->integer_in(least, most) : fallback;
}

int64_t read_expert_count(const JsonField& config, const ExpertKeys& keys) {
  const int64_t count = count_in(config, keys.count_key, keys.count, 0, kMaxExperts);
  if (keys.count_alias == nullptr) return count;
  const int64_t other = count_in(config, keys.count_alias, count, 0, kMaxExperts);
  if (other != count && config.find(keys.count_key)) {
    config[keys.count_alias].refuse(fmt::format("{} is {}; keep one", keys.count_key, count));
  }
  return other;
}

void read_mixture(const JsonField& config, const ExpertKeys& keys, ModelSpec& model) {
  Mixture& mixture = model.mixture;
  model.expert_layers = LayerSet::every(model.layers, 1);
  mixture.experts = read_expert_count(config, keys);
  mixture.width = keys.width > 0
                      ? count_in(config, "moe_intermediate_size", keys.width, 1, kMaxExpertWidth)
                      : model.ffn_hidden;
  mixture.router.chosen = count_in(config, "num_experts_per_tok", keys.chosen, 1,
                                   mixture.experts > 0 ? mixture.experts : kMaxExperts);
  if (keys.normalizes) {
    mixture.router.normalizes = flag_or_null(config, "norm_topk_prob", *keys.normalizes);
  }
}

void write_mixture(const ModelSpec& model, const ExpertKeys& keys, OrderedJson& config) {
  if (!model.has_experts()) return;
  const Mixture& mixture = model.mixture;
  config[keys.count_key] = mixture.experts;
  config[keys.width > 0 ? "moe_intermediate_size" : "intermediate_size"] = mixture.width;
  config["num_experts_per_tok"] = mixture.router.chosen;
  if (keys.normalizes) config["norm_topk_prob"] = mixture.router.normalizes;
}

/// Runs `own` after what the family does already.
void add_keys(Family& family, const OwnKeys& own) {
  family.read = [read = family.read, own](const JsonField& config) {
    ModelSpec model = read(config);
    own.read(config, model);
    return model;
  };
  family.write = [write = family.write, own](const ModelSpec& model, OrderedJson& config) {
    write(model, config);
    own.write(model, config);
  };
}

void add_fit(Family& family, const std::function<void(ModelSpec&)>& own) {
  family.fit = [fit = family.fit, own](ModelSpec& model) {
    fit(model);
    if (model.has_experts()) own(model);
  };
}

/// Published files have these keys, which other programs follow and transformers does not read.
void expect_usual_router(const JsonField& config) {
  for (const auto& [key, usual] :
       {std::pair{"scoring_func", "sigmoid"}, std::pair{"topk_method", "noaux_tc"}}) {
    if (config.get<std::string>(key, usual) != usual) {
      config[key].refuse(fmt::format("only {} is supported", usual));
    }
  }
  if (config.get<int64_t>("moe_layer_freq", 1) != 1) {
    config["moe_layer_freq"].refuse("only 1 is supported");
  }
}

void read_biased_router(const JsonField& config, const BiasedRouterKeys& keys, ModelSpec& model) {
  const auto first = config.get("first_k_dense_replace", keys.dense_layers);
  model.expert_layers =
      LayerSet::where(model.layers, [&](int64_t layer) { return layer >= first; });
  if (!model.has_experts()) return;
  expect_usual_router(config);
  Mixture& mixture = model.mixture;
  mixture.expert_bias = true;
  mixture.shared_width = mixture.width * count_in(config, "n_shared_experts", 1, 0, kMaxExperts);
  RouterOptions& router = mixture.router;
  router.score = RouterScore::sigmoid;
  router.scale = positive(config, "routed_scaling_factor", keys.scale);
  router.groups = count_in(config, "n_group", keys.groups, 1, kMaxExperts);
  router.chosen_groups = count_in(config, "topk_group", keys.chosen_groups, 1, router.groups);
  router.group_summands = kBiasedRouterSummands;
  // transformers fills up its choice from the other groups, which is certain if it takes them all.
  if (router.chosen == mixture.experts) router.chosen_groups = router.groups;
}

void write_biased_router(const ModelSpec& model, OrderedJson& config) {
  config["first_k_dense_replace"] = model.layers - model.expert_layers.size();
  if (!model.has_experts()) return;
  const Mixture& mixture = model.mixture;
  config.update({{"n_shared_experts", mixture.shared_width / mixture.width},
                 {"routed_scaling_factor", mixture.router.scale},
                 {"n_group", mixture.router.groups},
                 {"topk_group", mixture.router.chosen_groups},
                 {"scoring_func", "sigmoid"},
                 {"topk_method", "noaux_tc"}});
}

void fit_biased_router(ModelSpec& model) {
  const Mixture& mixture = model.mixture;
  const RouterOptions& router = mixture.router;
  need(model.expert_layers.numbers.front() + model.expert_layers.size() == model.layers,
       "a dense layer after one with experts, beside a sigmoid router or latent attention");
  need(mixture.shared_width % mixture.width == 0,
       "a --moe-shared-expert-intermediate-size that is no multiple of --moe-ffn-hidden-size");
  need(
      router.groups == 1 || router.group_summands == kBiasedRouterSummands,
      fmt::format("groups of experts that are ranked by their best {}, where transformers takes {}",
                  router.group_summands, kBiasedRouterSummands));
}

}  // namespace

Family mixture_like(std::string_view model_type, std::string_view class_name,
                    const LlamaDefaults& defaults, const ExpertKeys& keys, const OwnKeys& own) {
  const auto read = [keys](const JsonField& config, ModelSpec& model) {
    read_mixture(config, keys, model);
  };
  const auto write = [keys](const ModelSpec& model, OrderedJson& config) {
    write_mixture(model, keys, config);
  };
  Family family = llama_like(model_type, class_name, defaults, {read, write});
  add_keys(family, own);
  family.has_experts = true;
  family.balancing_coefficient = keys.balancing_coefficient;
  family.name({"mlp.router", "mlp.gate"});
  return family;
}

std::vector<Family::Name> fused_expert_names(std::string_view gate_and_up, std::string_view down) {
  return {{"mlp.experts.*.gate.weight", gate_and_up, Family::Form::fused},
          {"mlp.experts.*.up.weight", gate_and_up, Family::Form::fused},
          {"mlp.experts.*.down.weight", down, Family::Form::fused}};
}

void name_experts(Family& family, bool usually_fused) {
  std::vector<Family::Name> usual{{"mlp.experts.*.gate", "mlp.experts.*.gate_proj"},
                                  {"mlp.experts.*.up", "mlp.experts.*.up_proj"},
                                  {"mlp.experts.*.down", "mlp.experts.*.down_proj"}};
  family.other_names = fused_expert_names("mlp.experts.gate_up_proj", "mlp.experts.down_proj");
  if (usually_fused) std::swap(usual, family.other_names);
  for (const Family::Name& name : usual) family.name(name);
}

bool flag_or_null(const JsonField& config, std::string_view key, bool fallback) {
  return config.get(key, fallback && !config.has(key));
}

void read_sparse_layers(const JsonField& config, ModelSpec& model) {
  model.expert_layers = LayerSet::every(model.layers, size(config, "decoder_sparse_step", 1));
  if (model.mixture.experts == 0) model.expert_layers = {};
  if (const auto dense = config.find("mlp_only_layers")) {
    for (const JsonField& layer : dense->items()) {
      std::erase(model.expert_layers.numbers, layer.as<int64_t>());
    }
  }
}

void write_sparse_layers(const ModelSpec& model, OrderedJson& config) {
  config["decoder_sparse_step"] = 1;
  config["mlp_only_layers"] = model.expert_layers.others(model.layers).numbers;
}

void add_gated_shared_expert(Family& family, int64_t default_width) {
  static constexpr const char* kKey = "shared_expert_intermediate_size";
  const auto read = [default_width](const JsonField& config, ModelSpec& model) {
    if (!model.has_experts()) return;
    model.mixture.shared_width = count_in(config, kKey, default_width, 0, kMaxExpertWidth);
    model.mixture.shared_gate = model.mixture.shared_width > 0;
  };
  const auto write = [](const ModelSpec& model, OrderedJson& config) {
    if (model.has_experts()) config[kKey] = model.mixture.shared_width;
  };
  add_keys(family, {read, write});
  add_fit(family, [](ModelSpec& model) {
    if (model.mixture.shared_width > 0) return;
    model.mixture.shared_width = model.mixture.width;
    model.mixture.shared_gate = true;
  });
  family.name({"mlp.shared.gate", "mlp.shared_expert.gate_proj"});
  family.name({"mlp.shared.up", "mlp.shared_expert.up_proj"});
  family.name({"mlp.shared.down", "mlp.shared_expert.down_proj"});
  family.name({"mlp.shared_gate", "mlp.shared_expert_gate"});
}

void add_biased_router(Family& family, const BiasedRouterKeys& keys) {
  const auto read = [keys](const JsonField& config, ModelSpec& model) {
    read_biased_router(config, keys, model);
  };
  add_keys(family, {read, write_biased_router});
  add_fit(family, fit_biased_router);
  family.has_draft_layers = true;
  // The name of a whole tensor must come before that of its module.
  family.names.insert(family.names.begin(),
                      {"mlp.router.expert_bias", "mlp.gate.e_score_correction_bias"});
  family.name({"mlp.shared.gate", "mlp.shared_experts.gate_proj"});
  family.name({"mlp.shared.up", "mlp.shared_experts.up_proj"});
  family.name({"mlp.shared.down", "mlp.shared_experts.down_proj"});
}

}  // namespace bevatron::hugging_face
