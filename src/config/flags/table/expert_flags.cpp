#include "config/flags/flag_table.h"
#include "models/spec.h"

namespace bevatron {
namespace {

using namespace takes;
using enum Command;

constexpr FlagSpec kMixture[] = {
    flag("--num-experts", integer(0, kMaxExperts),
         "Replace MLPs by mixtures of N experts; 0 and 1 leave them.")
        .used_by({train, eval, generate, batches}),
    flag("--moe-ffn-hidden-size", integer(1, 1 << 20),
         "Width inside an expert; by default --ffn-hidden-size."),
    flag("--moe-layer-freq", text("N|LIST"),
         "Every Nth layer has experts, from the first on. In a list such as ([0]*3+[1]*11), 1 is "
         "such a layer.")
        .by_default("1"),
    flag("--moe-router-topk", integer(1, kMaxExperts), "The experts that a token goes to.")
        .by_default("2"),
    flag("--moe-router-score-function", choice("softmax|sigmoid|sqrtsoftplus"),
         "What turns the router's logits into weights.")
        .by_default("softmax"),
    toggle("--moe-router-pre-softmax",
           "Take the softmax over all experts, and not only the chosen."),
    flag("--moe-router-topk-scaling-factor", kPositive, "Multiplies the weights.").by_default("1"),
    flag("--moe-router-num-groups", integer(1, kMaxExperts), "Divide the experts into N groups."),
    flag("--moe-router-group-topk", integer(1, kMaxExperts),
         "A token chooses only within its N best groups."),
    toggle("--moe-router-enable-expert-bias",
           "Steer the choice by a bias that each step moves towards even loads."),
    toggle("--moe-apply-probs-on-input",
           "With one expert for a token, weigh its input and not its output."),
    flag("--moe-shared-expert-intermediate-size", integer(1, 1 << 20),
         "Add an MLP of this width that every token goes through."),
    toggle("--moe-shared-expert-gate",
           "Multiply its output by the sigmoid of a learned number for each token."),
};

constexpr FlagSpec kBalancing[] = {
    flag(
        "--moe-router-load-balancing-type",
        choice("aux_loss|seq_aux_loss|global_aux_loss|sinkhorn|none").list(),
        "Losses for uneven loads within a microbatch, a sample or a step; or Sinkhorn's iteration.")
        .by_default("aux_loss"),
    flag("--moe-aux-loss-coeff", kNotNegative.list(), "A coefficient for each of those losses.")
        .by_default("0"),
    flag("--moe-z-loss-coeff", kNotNegative,
         "The coefficient of a loss that keeps the router's logits small."),
    flag("--moe-router-bias-update-rate", kNotNegative, "How far a step moves an expert's bias.")
        .by_default("1e-3"),
    flag("--moe-expert-capacity-factor", {ValueKind::real, "X", -kMaxReal, 1e6},
         "Drop what an expert gets of a microbatch beyond X times an even share. By default, or "
         "below 0, nothing is dropped.")
        .used_by({train, eval}),
    flag("--moe-token-drop-policy", choice("probs|position"),
         "A full expert keeps the largest weights, or the earliest tokens.")
        .by_default("probs")
        .used_by({train, eval}),
    flag("--moe-input-jitter-eps", kBelowOne, "Multiply the router's input by noise within 1 +- X.")
        .used_by({train, eval}),
};

constexpr FlagSpec kUpcycling[] = {
    toggle("--moe-use-upcycling",
           "Start a new run from the dense model in --load, with copies of its MLPs as experts."),
    flag("--moe-upcycling-granularity", integer(1, kMaxExperts),
         "Cut each MLP into N experts, of 1/N of its width.")
        .by_default("1"),
};

constexpr FlagSpec kExpertParallelism[] = {
    flag("--expert-model-parallel-size", integer(1, kMaxExperts),
         "Deal the experts out to N sets of a stage's ranks.")
        .by_default("1"),
    flag("--expert-tensor-parallel-size", integer(1, 4096),
         "Ranks that share each expert; by default --tensor-model-parallel-size."),
};

}  // namespace

std::span<const FlagGroup> expert_flags() {
  static constexpr FlagGroup kGroups[] = {
      {"Mixture of experts", {train, eval, generate}, kMixture},
      {"Balancing the experts", {train}, kBalancing},
      {"Upcycling", {train}, kUpcycling},
      {"Expert parallelism", {train, batches, eval}, kExpertParallelism},
  };
  return kGroups;
}

}  // namespace bevatron
