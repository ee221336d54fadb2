#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

using namespace takes;
using enum Command;

constexpr FlagSpec kLength[] = {
    flag("--micro-batch-size", integer(1, kMaxBatch), "Samples that one rank runs at a time.")
        .used_by({train, batches, eval, retro}),
    flag("--global-batch-size", integer(1, kMaxBatch),
         "Samples per step over all ranks. In `train`, the default is one microbatch on each "
         "replica."),
    flag("--rampup-batch-size",
         integer(0, kMaxCount).counted(3, 3).shown_as("START INCREMENT SAMPLES"),
         "Grow the global batch from START, by INCREMENT at a time, over the first SAMPLES. Needs "
         "--train-samples."),
    flag("--step-batch-size-schedule", text("TOKENS:BATCH...").list(),
         "The global batch from so many consumed tokens on, as in '0:256 2.4B:512'. K, M, B and T "
         "stand for powers of 1000.")
        .used_by({train, batches}),
    toggle("--decrease-batch-size-if-needed",
           "Lower the global batch to a multiple of the replicas' microbatches.")
        .used_by({train, batches}),
    flag("--train-iters", integer(0, kMaxIterations), "The run's length in steps."),
    flag("--train-samples", integer(1, kMaxCount), "The run's length in samples."),
    flag("--train-tokens", integer(1, kMaxCount), "End sooner, once N tokens are consumed."),
    flag("--eval-interval", integer(1, kMaxCount), "Steps between validations.").by_default("1000"),
    flag("--eval-iters", integer(-1, kMaxIterations),
         "Global batches per validation; 0 or -1 for none.")
        .by_default("100"),
    toggle("--skip-train", "Run only the final validation and test."),
    flag("--exit-interval", integer(0, kMaxCount), "Save and stop at the next multiple of N steps.")
        .used_by({train}),
    flag("--exit-duration-in-mins", kNotNegative, "Save and stop once X minutes have passed.")
        .used_by({train}),
};

constexpr FlagSpec kValidation[] = {
    toggle("--full-validation",
           "Measure every token of the validation or test data once, whatever --eval-iters is."),
    toggle("--multiple-validation-sets",
           "Call the sets of the validation data by their numbers, as Megatron does. Needs "
           "--full-validation. Each set of a blend has its own loss anyway."),
    flag("--validation-set-names", text("NAME...").list(),
         "What to call those sets; by default the names of their files."),
};

constexpr FlagSpec kLearningRate[] = {
    flag("--lr", kNotNegative, "The learning rate after warm-up."),
    flag("--min-lr", kNotNegative, "The learning rate after decay.").by_default("0"),
    flag("--decoupled-lr", kNotNegative,
         "In place of --lr, for the word embedding and the output matrix."),
    flag("--decoupled-min-lr", kNotNegative, "Likewise in place of --min-lr."),
    flag("--lr-decay-style", choice("constant|linear|cosine|inverse-square-root|WSD"),
         "The shape of the decay. WSD holds the rate, and decays only at the end.")
        .by_default("linear"),
    flag("--lr-decay-iters", integer(1, kMaxIterations),
         "The step at which decay ends; by default the last."),
    flag("--lr-decay-samples", integer(1, kMaxCount), "The same, for --train-samples."),
    flag("--lr-decay-tokens", integer(1, kMaxCount).counted(0, 1),
         "The same in consumed tokens. Without N: the run's samples x --seq-length."),
    flag("--lr-warmup-iters", integer(0, kMaxIterations), "Steps of linear warm-up.")
        .by_default("0"),
    flag("--lr-warmup-samples", integer(0, kMaxCount), "The same, for --train-samples.")
        .by_default("0"),
    flag("--lr-warmup-tokens", integer(0, kMaxCount), "The same, for --lr-decay-tokens."),
    flag("--lr-warmup-fraction", kBelowOne, "Warm-up as a share of the decay's length."),
    flag("--lr-warmup-init", kNotNegative, "The rate at which warm-up starts.").by_default("0"),
    flag("--lr-wsd-decay-iters", integer(1, kMaxIterations), "Steps in WSD's final decay."),
    flag("--lr-wsd-decay-samples", integer(1, kMaxCount), "The same, for --train-samples."),
    flag("--lr-wsd-decay-style", choice("exponential|linear|cosine|minus_sqrt"),
         "The shape of that decay.")
        .by_default("exponential"),
};

constexpr FlagSpec kOptimizer[] = {
    flag("--optimizer", choice("adam|sgd|lion|muon|dist_muon"),
         "How the weights are updated: by AdamW, SGD with momentum, Lion or Muon.")
        .by_default("adam"),
    flag("--adam-beta1", kBelowOne, "Decay of the gradient's running mean.").by_default("0.9"),
    flag("--adam-beta2", kBelowOne, "Decay of its running square.").by_default("0.999"),
    flag("--adam-eps", kPositive, "Added to the update's denominator.").by_default("1e-8"),
    flag("--sgd-momentum", kBelowOne, "Decay of SGD's running sum of gradients.").by_default("0.9"),
    flag("--lion-beta1", kBelowOne, "The momentum's share of what Lion takes the sign of.")
        .by_default("0.95"),
    flag("--lion-beta2", kBelowOne, "Decay of that momentum.").by_default("0.98"),
    flag("--weight-decay", kNotNegative, "Decay of matrices and embeddings; Adam's is decoupled.")
        .by_default("0.01"),
    flag("--weight-decay-incr-style", choice("constant|linear|cosine"),
         "How weight decay grows over the run.")
        .by_default("constant"),
    flag("--start-weight-decay", kNotNegative, "Where that growth starts."),
    flag("--end-weight-decay", kNotNegative, "Where it ends."),
    flag("--clip-grad", kNotNegative, "The largest norm of the whole gradient; 0 for no limit.")
        .by_default("1"),
    toggle("--calculate-per-token-loss",
           "Average the gradient over all tokens of the step, not over microbatch means. "
           "This is the default for records, questions and images."),
    toggle("--no-calculate-per-token-loss",
           "Average it over microbatch means, as Megatron does. This is the default for text."),
};

constexpr FlagSpec kMuon[] = {
    flag("--muon-momentum", kBelowOne, "Decay of the gradient's running mean.").by_default("0.9"),
    toggle("--muon-nesterov", "Look one step ahead along that mean.").also("--muon-use-nesterov"),
    flag("--muon-scale-mode", choice("spectral|unit_rms_norm|shape_scaling"),
         "Scale the update of an R x C matrix by the root of max(R, C), R / C or max(1, R / C).")
        .by_default("spectral"),
    flag("--muon-extra-scale-factor", kNotNegative, "And by this; 0.2 gives about Adam's size.")
        .by_default("1"),
    flag("--muon-num-ns-steps", integer(1, 100), "Newton-Schulz iterations for each matrix.")
        .by_default("5"),
    flag("--muon-coefficient-type", choice("quintic|simple|aol|polar_express|cans|deepseekv4"),
         "Their polynomials.")
        .by_default("quintic"),
    flag("--muon-fp32-matmul-prec", choice("low|medium|high|highest"),
         "They run in bf16, or from high on in fp32.")
        .by_default("medium"),
    toggle("--muon-no-split-qkv", "Take attention's queries, keys and values for one matrix."),
    flag("--muon-scalar-optimizer", choice("adam|lion"),
         "For vectors, the word embedding and the output matrix.")
        .by_default("adam"),
    flag("--muon-tp-mode", choice("duplicated|distributed|blockwise"),
         "Matrices are always whole, so blockwise is refused where they are split.")
        .by_default("duplicated"),
};

constexpr FlagSpec kDeepSpeed[] = {
    toggle("--deepspeed", "Follow Megatron-DeepSpeed, with the file below."),
    flag("--deepspeed_config", path("FILE"),
         "DeepSpeed's JSON: batch sizes, clipping, precision, ZeRO and the curriculum."),
    flag("--zero-stage", integer(0, 3),
         "1 shards the optimizer's state, 2 also the gradients, and 3 also the weights. The file's "
         "stage wins.")
        .used_by({train}),
};

constexpr FlagGroup kTrainingGroups[] = {
    {"Batches and length of the run", {train, batches, retro}, kLength},
    {"Validation", {train}, kValidation},
    {"Learning rate", {train}, kLearningRate},
    {"Optimizer", {train}, kOptimizer},
    {"Muon", {train}, kMuon},
    {"DeepSpeed", {train, batches, retro}, kDeepSpeed},
};

}  // namespace

std::span<const FlagGroup> training_flags() { return kTrainingGroups; }

}  // namespace bevatron
