#include "models/mixture_options.h"

#include <fmt/ranges.h>

#include <cmath>

namespace bevatron {
namespace {

/// Each is a few tensors that every checkpoint lists.
constexpr int64_t kMaxExpertsInAll = 1 << 17;

std::string expert_layers_text(const ModelSpec& model) {
  for (int64_t period = 1; period <= model.layers; ++period) {
    const auto is_first_of_period = [&](int64_t layer) { return layer % period == 0; };
    if (model.expert_layers == LayerSet::where(model.layers, is_first_of_period))
      return std::to_string(period);
  }
  return fmt::format("[{}]",
                     fmt::join(LayerSpelling().digits(model.expert_layers, model.layers), ","));
}

void add_balancing_options(const Balancing& balancing, std::vector<SetOption>& options) {
  const auto add = [&](const char* key, const char* flag, const auto& value) {
    options.push_back(
        {{.key = key, .flag = flag, .only_in_training = true}, fmt::format("{}", value)});
  };
  std::vector<std::string_view> types;
  std::vector<double> coefficients;
  for (const auto& [type, coefficient] : {std::pair{"aux_loss", balancing.microbatch_loss},
                                          std::pair{"seq_aux_loss", balancing.sequence_loss},
                                          std::pair{"global_aux_loss", balancing.global_loss}}) {
    if (coefficient == 0) continue;
    types.emplace_back(type);
    coefficients.push_back(coefficient);
  }
  if (balancing.sinkhorn) types.emplace_back("sinkhorn");
  if (!types.empty())
    add("balancing", "--moe-router-load-balancing-type", fmt::format("{}", fmt::join(types, " ")));
  if (!coefficients.empty())
    add("balancing_losses", "--moe-aux-loss-coeff",
        fmt::format("{}", fmt::join(coefficients, " ")));
  if (balancing.z_loss > 0) add("z_loss", "--moe-z-loss-coeff", balancing.z_loss);
  if (balancing.bias_rate > 0)
    add("bias_rate", "--moe-router-bias-update-rate", balancing.bias_rate);
  if (balancing.capacity > 0) add("capacity", "--moe-expert-capacity-factor", balancing.capacity);
  if (balancing.drop_policy == DropPolicy::position)
    add("drop_policy", "--moe-token-drop-policy", "position");
  if (balancing.jitter > 0) add("jitter", "--moe-input-jitter-eps", balancing.jitter);
}

}  // namespace

std::vector<SetOption> mixture_options(const ModelSpec& model) {
  const Mixture& mixture = model.mixture;
  const RouterOptions& router = mixture.router;
  std::vector<SetOption> options;
  const auto add = [&](const char* key, const char* flag, const auto& value) {
    options.push_back({{key, flag}, fmt::format("{}", value)});
  };
  add("experts", "--num-experts", mixture.experts);
  add("expert_width", "--moe-ffn-hidden-size", mixture.width);
  add("chosen", "--moe-router-topk", router.chosen);
  if (model.expert_layers.size() < model.layers)
    add("expert_layers", "--moe-layer-freq", expert_layers_text(model));
  if (router.score != RouterScore::softmax) {
    add("score", "--moe-router-score-function",
        router.score == RouterScore::sigmoid ? "sigmoid" : "sqrtsoftplus");
  } else if (!router.normalizes) {
    add("pre_softmax", "--moe-router-pre-softmax", "");
  }
  if (router.scale != 1) add("router_scale", "--moe-router-topk-scaling-factor", router.scale);
  if (router.groups > 1) {
    add("groups", "--moe-router-num-groups", router.groups);
    add("chosen_groups", "--moe-router-group-topk", router.chosen_groups);
  }
  if (mixture.expert_bias) add("expert_bias", "--moe-router-enable-expert-bias", "");
  if (mixture.weighs_input) add("weighs_input", "--moe-apply-probs-on-input", "");
  if (mixture.shared_width > 0)
    add("shared_width", "--moe-shared-expert-intermediate-size", mixture.shared_width);
  if (mixture.shared_gate) add("shared_gate", "--moe-shared-expert-gate", "");
  add_balancing_options(mixture.balancing, options);
  return options;
}

std::vector<std::string> mixture_faults(const ModelSpec& model) {
  const Mixture& mixture = model.mixture;
  const RouterOptions& router = mixture.router;
  const Balancing& balancing = mixture.balancing;
  std::vector<std::string> faults;
  const auto expect = [&]<class... Args>(bool holds, fmt::format_string<Args...> text,
                                         Args&&... args) {
    if (!holds) faults.push_back(fmt::format(text, std::forward<Args>(args)...));
    return holds;
  };
  const auto in_range = [&](std::string_view flag, int64_t value, int64_t least, int64_t most) {
    return expect(value >= least && value <= most, "{} is {}, but it must be from {} to {}", flag,
                  value, least, most);
  };
  in_range("--moe-ffn-hidden-size", mixture.width, 1, 1 << 20);
  in_range("--moe-shared-expert-intermediate-size", mixture.shared_width, 0, 1 << 20);
  if (!in_range("--num-experts", mixture.experts, 1, kMaxExperts)) return faults;
  expect(mixture.experts * model.routers() <= kMaxExpertsInAll,
         "{} layers of --num-experts {} are more than the {} experts that a model may have",
         model.routers(), mixture.experts, kMaxExpertsInAll);
  if (in_range("--moe-router-topk", router.chosen, 1, mixture.experts) &&
      in_range("--moe-router-num-groups", router.groups, 1, mixture.experts) &&
      in_range("--moe-router-group-topk", router.chosen_groups, 1, router.groups) &&
      expect(mixture.experts % router.groups == 0,
             "--num-experts {} is not a multiple of --moe-router-num-groups {}", mixture.experts,
             router.groups)) {
    const int64_t size = mixture.experts / router.groups;
    expect(router.chosen <= router.chosen_groups * size && router.group_summands >= 1 &&
               router.group_summands <= size,
           "--moe-router-topk {} cannot be chosen from --moe-router-group-topk {} groups of {} "
           "experts",
           router.chosen, router.chosen_groups, size);
  }
  expect(
      !mixture.expert_bias || router.score != RouterScore::softmax,
      "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid or sqrtsoftplus");
  expect(!mixture.weighs_input || router.chosen == 1,
         "--moe-apply-probs-on-input needs --moe-router-topk 1");
  expect(!mixture.shared_gate || mixture.shared_width > 0,
         "--moe-shared-expert-gate needs --moe-shared-expert-intermediate-size");
  const double losses = balancing.microbatch_loss + balancing.sequence_loss + balancing.global_loss;
  expect(!balancing.sinkhorn || (losses == 0 && router.groups == 1 && router.scale == 1 &&
                                 !mixture.expert_bias && !router.normalizes),
         "--moe-router-load-balancing-type sinkhorn takes no balancing loss, groups, scaling "
         "factor or expert bias; remove those");
  const std::array numbers{
      router.scale,          balancing.microbatch_loss, balancing.sequence_loss,
      balancing.global_loss, balancing.z_loss,          balancing.bias_rate,
      balancing.capacity,    balancing.jitter,          1 - balancing.jitter};
  expect(std::ranges::all_of(numbers,
                             [](double number) { return std::isfinite(number) && number >= 0; }),
         "the router's scaling factor and balancing settings must be finite and not negative");
  return faults;
}

}  // namespace bevatron
