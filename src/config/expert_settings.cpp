#include "config/expert_settings.h"

#include <algorithm>

#include "base/numbers.h"
#include "config/execution_settings.h"
#include "config/flags/flag_table.h"
#include "config/flags/words.h"

namespace bevatron {
namespace {

constexpr std::string_view kExpertSets = "--expert-model-parallel-size";
constexpr std::string_view kExpertSharers = "--expert-tensor-parallel-size";
constexpr std::string_view kBalancingType = "--moe-router-load-balancing-type";
constexpr std::string_view kBalancingCoefficient = "--moe-aux-loss-coeff";

constexpr std::pair<std::string_view, double Balancing::*> kBalancingLosses[] = {
    {"aux_loss", &Balancing::microbatch_loss},
    {"seq_aux_loss", &Balancing::sequence_loss},
    {"global_aux_loss", &Balancing::global_loss}};

class ExpertReader {
 public:
  explicit ExpertReader(ModelChanges& changes)
      : changes_(changes),
        flags_(changes.flags),
        findings_(changes.findings),
        model_(changes.model),
        mixture_(changes.model.mixture),
        fresh_(!changes.model.has_experts()) {}

  void read() {
    const int64_t experts = flags_.integer("--num-experts").value_or(mixture_.experts);
    if (experts < 2) return stay_dense();
    if (fresh_ && changes_.saved != nullptr) {
      return findings_.problem(
          "--num-experts {} is given, but {} is a dense model; remove the flag, or train with "
          "--moe-use-upcycling to make experts of its MLPs",
          experts, changes_.saved->folder.string());
    }
    refuse_deepspeed();
    changes_.take("--num-experts", mixture_.experts);
    read_layers();
    read_width();
    changes_.take("--moe-shared-expert-intermediate-size", mixture_.shared_width);
    changes_.take("--moe-shared-expert-gate", mixture_.shared_gate, true);
    changes_.take("--moe-apply-probs-on-input", mixture_.weighs_input, true);
    changes_.take("--moe-router-enable-expert-bias", mixture_.expert_bias, true);
    if (fresh_) mixture_.router_bias = model_.linear_bias;
    read_balancing();
    read_router();
    read_groups();
  }

 private:
  void stay_dense() {
    if (!fresh_ && flags_.has("--num-experts")) {
      findings_.problem("--num-experts {} is given, but {} has {} experts; remove the flag",
                        flags_.text("--num-experts"), changes_.saved->folder.string(),
                        mixture_.experts);
    }
    if (!fresh_ || flags_.is_faulty("--num-experts")) return;
    for (const FlagGroup& group : expert_flags()) {
      for (const FlagSpec& spec : group.flags) {
        if (spec.name.starts_with("--moe-"))
          findings_.idle_without("--num-experts of 2 or more", {spec.name});
      }
    }
  }

  void refuse_deepspeed() {
    const std::vector<std::string_view> theirs = split_words(kDeepSpeedExpertFlags, " =");
    for (const Flags::Given& given : flags_.given()) {
      const std::string_view name = given.spec->name;
      if (std::ranges::count(theirs, name) == 0) continue;
      findings_.problem(
          "{} with --num-experts asks for Megatron-DeepSpeed's experts, which route and drop in "
          "other ways. Remove it, "
          "and describe them with Megatron-LM's flags, such as --moe-router-topk and "
          "--moe-layer-freq",
          name);
    }
    // A script of Megatron-DeepSpeed's may leave all of its flags out, but never has this one.
    if (fresh_ && flags_.has("--deepspeed") && !flags_.has("--moe-router-topk")) {
      findings_.problem(
          "--deepspeed with --num-experts may mean Megatron-DeepSpeed's experts, which route and "
          "drop in other ways; to get Megatron-LM's, add --moe-router-topk");
    }
  }

  /// Without a flag of their own, the experts are as wide as --ffn-hidden-size says. That cannot
  /// change a loaded model's, even if no dense layer is there to object.
  void read_width() {
    constexpr std::string_view kFlag = "--moe-ffn-hidden-size";
    if (flags_.has(kFlag)) return changes_.take(kFlag, mixture_.width);
    if (!fresh_ && model_.ffn_hidden != changes_.saved->model.ffn_hidden)
      changes_.take("--ffn-hidden-size", mixture_.width);
  }

  void read_layers() {
    constexpr std::string_view kFlag = "--moe-layer-freq";
    if (!fresh_ && !flags_.has(kFlag)) return;
    if (const int64_t period = parse_integer(flags_.text(kFlag)).value_or(0); period > 0) {
      return changes_.set(
          kFlag, model_.expert_layers,
          LayerSet::where(model_.layers, [&](int64_t layer) { return layer % period == 0; }));
    }
    const bool was_clean = findings_.clean();
    changes_.take_layers(kFlag, {}, model_.expert_layers);
    if (was_clean && findings_.clean() && !model_.has_experts()) {
      findings_.problem("{} {} gives no layer experts; put a 1 in it, or remove --num-experts",
                        kFlag, flags_.text(kFlag));
    }
  }

  /// A flag contradicts the settings of a run, but is free to choose others than a model came with.
  template <class T>
  void tune(std::string_view flag, T& field, T wanted) {
    if (!fresh_ && changes_.saved->training) return changes_.set(flag, field, wanted);
    field = wanted;
  }

  void read_balancing() {
    Balancing& balancing = mixture_.balancing;
    read_balancing_losses();
    for (const auto& [flag, field] :
         {std::pair{"--moe-z-loss-coeff", &balancing.z_loss},
          std::pair{"--moe-input-jitter-eps", &balancing.jitter},
          std::pair{"--moe-expert-capacity-factor", &balancing.capacity}}) {
      if (flags_.has(flag)) tune(flag, *field, std::max(*flags_.real(flag), 0.0));
    }
    if (flags_.real("--moe-expert-capacity-factor") == 0) {
      findings_.problem(
          "--moe-expert-capacity-factor 0 would drop every token; give -1 to drop none");
    }
    constexpr std::string_view kPolicy = "--moe-token-drop-policy";
    if (balancing.capacity == 0) {
      findings_.idle_without("--moe-expert-capacity-factor", {kPolicy});
      balancing.drop_policy = {};
    } else if (flags_.has(kPolicy)) {
      tune(kPolicy, balancing.drop_policy, flags_.choice<DropPolicy>(kPolicy));
    }
    constexpr std::string_view kRate = "--moe-router-bias-update-rate";
    if (!mixture_.expert_bias) {
      findings_.idle_without("--moe-router-enable-expert-bias", {kRate});
    } else if (flags_.has(kRate) ||
               (balancing.bias_rate == 0 && flags_.has("--moe-router-enable-expert-bias"))) {
      tune(kRate, balancing.bias_rate, *flags_.real(kRate));
    }
  }

  void read_balancing_losses() {
    if (!flags_.has(kBalancingType) && !flags_.has(kBalancingCoefficient)) return;
    const Balancing before = mixture_.balancing;
    std::vector<std::string> types =
        flags_.has(kBalancingType) ? flags_.list(kBalancingType) : types_of(before);
    const std::vector<std::string> coefficients = flags_.list(kBalancingCoefficient);
    const bool given = flags_.has(kBalancingCoefficient);
    if (given && coefficients.size() != types.size()) {
      return findings_.problem("{} has {} numbers, but {} has {} types; give one for each",
                               kBalancingCoefficient, coefficients.size(), kBalancingType,
                               types.size());
    }
    const auto sinkhorn = std::ranges::find(types, "sinkhorn");
    Balancing wanted = before;
    wanted.sinkhorn = sinkhorn != types.end();
    bool other_types = wanted.sinkhorn != before.sinkhorn;
    for (const auto& [type, member] : kBalancingLosses) {
      const auto named = std::ranges::find(types, type);
      if (named == types.end()) {
        other_types |= std::exchange(wanted.*member, 0) > 0;
      } else if (given) {
        wanted.*member = parse_real(coefficients[named - types.begin()]).value();
      } else if (wanted.*member == 0) {
        findings_.warn("{} {} has no effect without {}", kBalancingType, type,
                       kBalancingCoefficient);
      }
    }
    if (other_types) {
      tune(kBalancingType, mixture_.balancing, wanted);
    } else {
      for (const auto& [type, member] : kBalancingLosses)
        tune(kBalancingCoefficient, mixture_.balancing.*member, wanted.*member);
    }
    if (given && sinkhorn != types.end() &&
        parse_real(coefficients[sinkhorn - types.begin()]) != 0) {
      findings_.problem("{} sinkhorn has no loss, so {} must be 0", kBalancingType,
                        kBalancingCoefficient);
    }
    std::ranges::sort(types);
    if (const auto twice = std::ranges::adjacent_find(types); twice != types.end()) {
      findings_.problem("{} names {} twice; keep one", kBalancingType, *twice);
    }
  }

  static std::vector<std::string> types_of(const Balancing& balancing) {
    std::vector<std::string> types;
    for (const auto& [type, member] : kBalancingLosses) {
      if (balancing.*member > 0) types.emplace_back(type);
    }
    if (types.empty()) types.emplace_back(balancing.sinkhorn ? "sinkhorn" : "aux_loss");
    return types;
  }

  void read_router() {
    constexpr std::string_view kScore = "--moe-router-score-function";
    constexpr std::string_view kPreSoftmax = "--moe-router-pre-softmax";
    RouterOptions& router = mixture_.router;
    const RouterOptions before = router;
    changes_.take("--moe-router-topk", router.chosen);
    changes_.take("--moe-router-topk-scaling-factor", router.scale);
    const bool alone = router.chosen == 1;
    if (mixture_.balancing.sinkhorn) {  // Megatron's Sinkhorn router has weights of its own.
      findings_.idle_without("a router other than sinkhorn", {kScore, kPreSoftmax});
      changes_.set(kBalancingType, router.score,
                   alone ? RouterScore::sigmoid : RouterScore::softmax);
      return changes_.set(kBalancingType, router.normalizes, false);
    }
    changes_.choose(kScore, router.score);
    // Megatron's rule, unless an imported model has its own for this score.
    const bool softmax = router.score == RouterScore::softmax;
    if (fresh_ || router.score != before.score ||
        (!softmax && before.normalizes == (before.chosen > 1))) {
      router.normalizes = softmax ? !flags_.has(kPreSoftmax) : !alone;
    }
    if (softmax) changes_.take(kPreSoftmax, router.normalizes, false);
    if (alone && router.normalizes && (fresh_ || before.chosen > 1 || !before.normalizes)) {
      findings_.problem(
          "with --moe-router-topk 1 every weight would be 1, and the router would not learn; add "
          "{}",
          kPreSoftmax);
    }
  }

  void read_groups() {
    constexpr std::string_view kGroupCount = "--moe-router-num-groups";
    constexpr std::string_view kChosenGroups = "--moe-router-group-topk";
    RouterOptions& router = mixture_.router;
    const RouterOptions before = router;
    if (router.groups == 1 && !flags_.has(kChosenGroups))
      return findings_.idle_without(kChosenGroups, {kGroupCount});
    if (router.groups == 1 && !flags_.has(kGroupCount))
      return findings_.missing(kGroupCount, "--moe-router-group-topk chooses among them");
    // A choice of all groups is stored as no groups.
    if (!fresh_ && router.groups == 1 &&
        flags_.integer(kGroupCount) == flags_.integer(kChosenGroups))
      return;
    changes_.take(kGroupCount, router.groups);
    changes_.take(kChosenGroups, router.chosen_groups);
    // Megatron's rule, which an imported model need not follow.
    const RouterOptions& saved = fresh_ ? before : changes_.saved->model.mixture.router;
    if (saved.groups == 1 || saved.group_summands == saved.chosen / saved.chosen_groups) {
      router.group_summands = router.chosen / router.chosen_groups;
    }
  }

  ModelChanges& changes_;
  const Flags& flags_;
  Findings& findings_;
  ModelSpec& model_;
  Mixture& mixture_;
  bool fresh_;  ///< No checkpoint has brought experts.
};

}  // namespace

void read_experts(ModelChanges& changes) { ExpertReader(changes).read(); }

bool wants_experts(const Flags& flags, const CheckpointInfo* saved) {
  return flags.integer("--num-experts").value_or(0) > 1 ||
         (saved != nullptr && saved->model.has_experts());
}

std::optional<ExpertGrid> read_expert_grid(const Flags& flags, const ModelSpec& model,
                                           const MeshShape& mesh, Findings& findings) {
  const ExpertGrid grid{static_cast<int>(flags.integer(kExpertSharers).value_or(mesh.tp)),
                        static_cast<int>(*flags.integer(kExpertSets))};
  if (!model.has_experts()) {
    if (grid.ep > 1 && !flags.is_faulty("--num-experts"))
      findings.problem("{} {} needs a model with experts; see --num-experts", kExpertSets, grid.ep);
    return std::nullopt;
  }
  const auto divides = [&](std::string_view flag, int64_t size, std::string_view axis, int ranks) {
    if (size % ranks != 0)
      findings.problem("{} {} is not a multiple of {} {}", flag, size, axis, ranks);
    return size % ranks == 0;
  };
  bool fits = divides("--num-experts", model.mixture.experts, kExpertSets, grid.ep);
  fits &= divides("--moe-ffn-hidden-size", model.mixture.width, kExpertSharers, grid.tp);
  if (const int stage = mesh.stage_size(); stage % grid.size() != 0) {
    findings.problem(
        "{} {} with {} {} needs a multiple of {} ranks in each pipeline stage, but there {} {}; "
        "lower one, or start more, for example with --nproc {}",
        kExpertSets, grid.ep, kExpertSharers, grid.tp, grid.size(), stage == 1 ? "is" : "are",
        stage, round_up(mesh.world_size(), replica_ranks(flags)));
    fits = false;
  }
  return fits ? grid : ExpertGrid();
}

}  // namespace bevatron
