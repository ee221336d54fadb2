#include "formats/megatron/expert_arguments.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "models/mixture_options.h"

namespace bevatron::megatron {
namespace {

constexpr std::array<std::string_view, 3> kScoreNames{"softmax", "sigmoid", "sqrtsoftplus"};
constexpr std::array<std::string_view, 2> kDropPolicyNames{"probs", "position"};
constexpr std::pair<std::string_view, double Balancing::*> kLossNames[] = {
    {"aux_loss", &Balancing::microbatch_loss},
    {"seq_aux_loss", &Balancing::sequence_loss},
    {"global_aux_loss", &Balancing::global_loss}};

template <class Enum>
Enum read_choice(const PickleFields& args, const char* key,
                 std::span<const std::string_view> names) {
  const auto name = args.get(key, std::string(names.front()));
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) fail("{} has {} {}, which is not supported", args.origin(), key, name);
  return static_cast<Enum>(found - names.begin());
}

/// A list, or one value.
std::vector<const PickleValue*> one_or_more(const PickleFields& args, const char* key) {
  const PickleValue* value = args.value().find(key);
  if (value == nullptr) return {};
  return value->kind == PickleValue::Kind::sequence ? value->items : std::vector{value};
}

double coefficient_of(const PickleValue& value, const PickleFields& args) {
  if (value.kind == PickleValue::Kind::real) return value.real;
  if (value.kind == PickleValue::Kind::integer) return static_cast<double>(value.integer);
  fail("{}: `moe_aux_loss_coeff` has a type or value that is not supported", args.origin());
}

void read_balancing_types(const PickleFields& args, Balancing& balancing) {
  std::vector<std::string> types;
  for (const PickleValue* type : one_or_more(args, "moe_router_load_balancing_type"))
    types.push_back(type->text);
  if (types.empty()) types.emplace_back("aux_loss");
  const std::vector<const PickleValue*> coefficients = one_or_more(args, "moe_aux_loss_coeff");
  if (!coefficients.empty() && coefficients.size() != types.size()) {
    fail("{}: `moe_aux_loss_coeff` has {} numbers for {} types of balancing", args.origin(),
         coefficients.size(), types.size());
  }
  // Megatron takes the first of a type that is named twice, and Sinkhorn's only if it is alone.
  balancing.sinkhorn = types == std::vector<std::string>{"sinkhorn"};
  for (size_t i = types.size(); i-- > 0;) {
    if (types[i] == "none" || types[i] == "sinkhorn") continue;
    const auto* loss =
        std::ranges::find(kLossNames, types[i], [](auto& pair) { return pair.first; });
    if (loss == std::end(kLossNames)) {
      fail("{} has moe_router_load_balancing_type {}, which is not supported", args.origin(),
           types[i]);
    }
    balancing.*loss->second = coefficients.empty() ? 0 : coefficient_of(*coefficients[i], args);
  }
}

Balancing read_balancing(const PickleFields& args, bool expert_bias) {
  Balancing balancing{.z_loss = args.get("moe_z_loss_coeff", 0.0),
                      .bias_rate = expert_bias ? args.get("moe_router_bias_update_rate", 1e-3) : 0,
                      .capacity = std::max(args.get("moe_expert_capacity_factor", 0.0), 0.0),
                      .jitter = args.get("moe_input_jitter_eps", 0.0)};
  if (args.get("moe_expert_capacity_factor", 1.0) == 0)
    fail("{}: `moe_expert_capacity_factor` cannot be 0", args.origin());
  if (balancing.capacity > 0)
    balancing.drop_policy =
        read_choice<DropPolicy>(args, "moe_token_drop_policy", kDropPolicyNames);
  read_balancing_types(args, balancing);
  return balancing;
}

/// Sets what Megatron derives from the rest.
RouterOptions by_megatrons_rules(RouterOptions router, bool sinkhorn) {
  if (sinkhorn) {
    return {.chosen = router.chosen,
            .score = router.chosen == 1 ? RouterScore::sigmoid : RouterScore::softmax,
            .normalizes = false};
  }
  if (router.score != RouterScore::softmax) router.normalizes = router.chosen > 1;
  if (router.groups > 1) router.group_summands = router.chosen / router.chosen_groups;
  return router;
}

RouterOptions read_router(const PickleFields& args, bool sinkhorn) {
  RouterOptions router{
      .chosen = read_size(args, "moe_router_topk", 2),
      .score = read_choice<RouterScore>(args, "moe_router_score_function", kScoreNames),
      .normalizes = !args.get("moe_router_pre_softmax", false),
      .scale = args.get("moe_router_topk_scaling_factor", 1.0)};
  if (router.scale == 0) router.scale = 1;  // Megatron takes it for none.
  if (args.has("moe_router_topk_limited_devices")) {
    router.groups = read_grid(args).ep;
    router.chosen_groups = read_size(args, "moe_router_topk_limited_devices");
  } else if (args.get<int64_t>("moe_router_group_topk", 0) != 0) {
    router.groups = read_size(args, "moe_router_num_groups");
    router.chosen_groups = read_size(args, "moe_router_group_topk");
  }
  return by_megatrons_rules(router, sinkhorn);
}

LayerSet read_expert_layers(const PickleFields& args, int64_t layers) {
  const PickleValue* pattern = args.value().find("moe_layer_freq");
  if (const auto digits = pattern != nullptr ? pattern->integers() : std::nullopt) {
    if (std::ssize(*digits) == layers) return LayerSpelling().of_digits(*digits);
    fail("{}: `moe_layer_freq` lists {} layers, but the model has {}", args.origin(),
         digits->size(), layers);
  }
  const int64_t period = read_size(args, "moe_layer_freq", 1);
  return LayerSet::where(layers, [&](int64_t layer) { return layer % period == 0; });
}

bool is_pre_softmax(const Mixture& mixture) {
  return mixture.router.score == RouterScore::softmax && !mixture.router.normalizes &&
         !mixture.balancing.sinkhorn;
}

template <class Number>
Pickled none_unless(bool set, Number value) {
  return set ? Pickled(value) : Pickled();
}

Pickled::Entries balancing_arguments(const Balancing& balancing) {
  std::vector<Pickled> types;
  std::vector<Pickled> coefficients;
  for (const auto& [name, member] : kLossNames) {
    if (balancing.*member == 0) continue;
    types.emplace_back(name);
    coefficients.emplace_back(balancing.*member);
  }
  if (types.empty()) {
    types.emplace_back(balancing.sinkhorn ? "sinkhorn" : "aux_loss");
    coefficients.emplace_back(0.0);
  }
  const bool one = types.size() == 1;
  return {
      {"moe_router_load_balancing_type", one ? types.front() : Pickled::list(types)},
      {"moe_aux_loss_coeff", one ? coefficients.front() : Pickled::list(coefficients)},
      {"moe_z_loss_coeff", none_unless(balancing.z_loss > 0, balancing.z_loss)},
      {"moe_router_bias_update_rate", balancing.bias_rate},
      {"moe_expert_capacity_factor", none_unless(balancing.capacity > 0, balancing.capacity)},
      {"moe_token_drop_policy", kDropPolicyNames.at(static_cast<size_t>(balancing.drop_policy))},
      {"moe_input_jitter_eps", none_unless(balancing.jitter > 0, balancing.jitter)}};
}

}  // namespace

int64_t read_expert_count(const PickleFields& args) {
  const PickleValue* count = args.value().find("num_experts");
  if (count == nullptr) return 0;
  if (const auto list = count->integers()) {
    if (std::ranges::all_of(*list, [](int64_t experts) { return experts == 1; })) return 0;
    fail(
        "{} has a list as `num_experts`, and so Megatron-DeepSpeed's experts, which are not "
        "supported",
        args.origin());
  }
  const auto experts = args.get<int64_t>("num_experts");
  if (experts < 0 || experts > kMaxExperts)
    fail("{}: `num_experts` cannot be {}", args.origin(), experts);
  if (experts > 0 && is_legacy(args)) {
    fail("{} has `num_experts` in a legacy model, whose SwitchMLP is not supported", args.origin());
  }
  return experts;
}

void read_mixture(const PickleFields& args, const TensorEvidence& tensors, ModelSpec& model) {
  const int64_t experts = read_expert_count(args);
  model.expert_layers = experts > 0 ? read_expert_layers(args, model.layers) : LayerSet();
  if (!model.has_experts()) return;
  refuse_settings(args, {"moe_latent_size", "moe_router_force_load_balancing",
                         "moe_router_force_biased", "moe_enable_routing_replay", "moe_extended_tp",
                         "moe_token_dropping", "moe_expert_rank_capacity_factor",
                         "moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"});
  if (!tensors.find("mlp.router.weight"))
    fail("{} has `num_experts` {}, but no layer has a router", args.origin(), experts);
  if (tensors.find("mlp.experts.weight1") || tensors.find("mlp.experts.linear_fc1.weight")) {
    fail(
        "{} has all of a rank's experts in one tensor, as under `moe_use_legacy_grouped_gemm` or "
        "`moe_single_grouped_weight`; have Megatron save it with --ckpt-format torch_dist",
        args.origin());
  }
  const bool expert_bias = args.get("moe_router_enable_expert_bias", false);
  const Balancing balancing = read_balancing(args, expert_bias);
  const Shape down = tensors.shape(fmt::format("{}0.linear_fc2.weight", kExpertPrefix));
  const auto shared_width = args.get<int64_t>("moe_shared_expert_intermediate_size", 0);
  // Before the flag, a layer's spec asked for the gate.
  const bool shared_gate = args.get("moe_shared_expert_gate", false) ||
                           tensors.find("mlp.shared_experts.gate_weight").has_value();
  model.mixture = {.experts = experts,
                   .width = down.cols * tensors.grid.expert_tp,
                   .router = read_router(args, balancing.sinkhorn),
                   // Older versions have none, whatever the other layers have.
                   .router_bias = tensors.find("mlp.router.bias").has_value(),
                   .expert_bias = expert_bias,
                   .weighs_input = args.get("moe_apply_probs_on_input", false),
                   .shared_width = shared_width,
                   .shared_gate = shared_width > 0 && shared_gate,
                   .balancing = balancing};
}

std::vector<std::string> unwritable_mixture(const ModelSpec& model) {
  if (!model.has_experts()) return {};
  const Mixture& mixture = model.mixture;
  const RouterOptions& router = mixture.router;
  const RouterOptions theirs = by_megatrons_rules(router, mixture.balancing.sinkhorn);
  std::vector<std::string> faults;
  if (router.group_summands != theirs.group_summands) {
    faults.push_back(fmt::format(
        "groups of experts that are ranked by their best {} (Megatron's would be by their best {})",
        router.group_summands, theirs.group_summands));
  } else if (router != theirs || (router.chosen == 1 && router.normalizes)) {
    faults.push_back(fmt::format("a {} router that {} the weights of its {} chosen experts",
                                 kScoreNames.at(static_cast<size_t>(router.score)),
                                 router.normalizes ? "normalises" : "does not normalise",
                                 router.chosen));
  }
  if (mixture.router_bias && !model.linear_bias)
    faults.emplace_back("a bias in its router but none in its other layers");
  if (mixture.shared_width > 0 && model.linear_bias)
    faults.emplace_back("a shared expert beside layers with biases");
  if (mixture.balancing.sinkhorn && mixture.balancing.capacity > 0)
    faults.emplace_back("--moe-expert-capacity-factor with the sinkhorn router");
  return faults;
}

Pickled::Entries mixture_arguments(const ModelSpec& model, const ExportLayout& layout) {
  const Mixture& mixture = model.mixture;
  const RouterOptions& router = mixture.router;
  const std::vector<int64_t> digits = LayerSpelling().digits(model.expert_layers, model.layers);
  const bool all = model.expert_layers.size() == model.layers;
  const RouterScore score = mixture.balancing.sinkhorn ? RouterScore::softmax : router.score;
  Pickled::Entries entries{
      {"num_experts", mixture.experts},
      {"moe_layer_freq", all ? Pickled(1) : Pickled::list({digits.begin(), digits.end()})},
      {"moe_ffn_hidden_size", mixture.width},
      {"moe_router_topk", router.chosen},
      {"moe_router_score_function", kScoreNames.at(static_cast<size_t>(score))},
      {"moe_router_pre_softmax", is_pre_softmax(mixture)},
      {"moe_router_topk_scaling_factor", none_unless(router.scale != 1, router.scale)},
      {"moe_router_num_groups", none_unless(router.groups > 1, router.groups)},
      {"moe_router_group_topk", none_unless(router.groups > 1, router.chosen_groups)},
      {"moe_router_enable_expert_bias", mixture.expert_bias},
      {"moe_apply_probs_on_input", mixture.weighs_input},
      {"moe_shared_expert_intermediate_size",
       none_unless(mixture.shared_width > 0, mixture.shared_width)},
      {"moe_shared_expert_gate", mixture.shared_gate},
      {"moe_grouped_gemm", layout.grouped_experts},
      {"expert_model_parallel_size", layout.grid.ep},
      {"expert_tensor_parallel_size", layout.grid.expert_tp}};
  std::ranges::move(balancing_arguments(mixture.balancing), std::back_inserter(entries));
  return entries;
}

void add_mixture_flags(CommandLine& line, const ModelSpec& model, const ExportLayout& layout) {
  const Mixture& mixture = model.mixture;
  line.add("--expert-model-parallel-size", layout.grid.ep);
  line.add("--expert-tensor-parallel-size", layout.grid.expert_tp);
  line.toggle("--sequence-parallel", layout.grid.tp > 1);
  line.toggle("--moe-grouped-gemm", layout.grouped_experts);
  line.add("--moe-token-dispatcher-type", "alltoall");
  line.add("--moe-router-dtype", "fp32");
  for (const auto& [option, value] : mixture_options(model)) {
    line.toggle(option.flag);
    for (const auto word : std::views::split(value, ' '))
      line.words.emplace_back(word.begin(), word.end());
  }
  if (mixture.expert_bias && mixture.balancing.bias_rate == 0)
    line.add("--moe-router-bias-update-rate", 0);
}

}  // namespace bevatron::megatron
