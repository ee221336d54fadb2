#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

using namespace takes;
using enum Command;

constexpr FlagSpec kPrecision[] = {
    toggle("--bf16", "Weights and activations in bfloat16, with fp32 master weights.")
        .used_by({train, eval, generate}),
    toggle("--fp16", "The same in float16, with loss scaling.").used_by({train, eval, generate}),
    flag("--loss-scale", kPositive, "A fixed loss scale for --fp16, in place of a dynamic one."),
    flag("--initial-loss-scale", kPositive, "Where the dynamic scale starts.")
        .by_default("4294967296"),
    flag("--min-loss-scale", kPositive, "The lowest that it may fall.").by_default("1"),
    flag("--loss-scale-window", integer(1, kMaxCount), "Steps without overflow that double it.")
        .by_default("1000"),
    flag("--hysteresis", integer(1, kMaxCount), "Overflows after which it starts to halve.")
        .by_default("2"),
};

constexpr FlagSpec kFp8[] = {
    flag("--fp8-format", choice("e4m3|hybrid"),
         "Give the layers' matrix products 8-bit operands; hybrid keeps gradients in e5m2."),
    toggle("--fp8-hybrid", "The same as --fp8-format hybrid."),
    toggle("--fp8-e4m3", "The same as --fp8-format e4m3."),
    flag("--fp8-recipe", choice("delayed|tensorwise|blockwise|mxfp8"),
         "Scale by earlier microbatches, by the operand itself, or by each of its blocks of 128 or "
         "32 values.")
        .by_default("delayed"),
    toggle("--first-last-layers-bf16", "Leave the first and the last layers out of fp8."),
    flag("--num-layers-at-start-in-bf16", integer(0, 10'000), "How many at the start.")
        .by_default("1"),
    flag("--num-layers-at-end-in-bf16", integer(0, 10'000), "How many at the end.").by_default("1"),
    flag("--fp8-margin", integer(0, 64), "Lower each delayed scale by N powers of two.")
        .by_default("0"),
    flag("--fp8-amax-history-len", integer(1, 1 << 16),
         "How many past magnitudes each operand remembers.")
        .by_default("1"),
    flag("--fp8-amax-compute-algo", choice("most_recent|max"), "Which of them sets the scale.")
        .by_default("most_recent"),
    toggle("--no-fp8-wgrad", "Compute weight gradients from wide operands.")
        .also("--disable-fp8-wgrad"),
};

constexpr FlagSpec kParallelism[] = {
    flag("--tensor-model-parallel-size", integer(1, 4096), "Ranks that share each layer.")
        .by_default("1")
        .used_by({train, batches, eval, generate}),
    flag("--pipeline-model-parallel-size", integer(1, 4096),
         "Stages that the layers are dealt to. Further ranks become data-parallel replicas.")
        .by_default("1")
        .used_by({train, batches, eval}),
    toggle("--sequence-parallel", "Also share norms and dropout among the tensor-parallel ranks."),
    flag("--context-parallel-size", integer(1, 4096), "Ranks that divide each sample's tokens.")
        .by_default("1")
        .used_by({train, batches, eval}),
    flag("--cp-comm-type", choice("p2p|all_gather|a2a|a2a+p2p").list(),
         "How attention reaches the other ranks' tokens: one value, or one for each layer. The "
         "default is p2p."),
    flag("--hierarchical-context-parallel-sizes", integer(1, 4096).counted(2, 2).shown_as("A B"),
         "For a2a+p2p: A neighbours trade tokens for heads, and B such groups pass keys round."),
    flag("--ds-sequence-parallel-size", integer(1, 4096),
         "The same as --context-parallel-size, with a2a as the default --cp-comm-type.")
        .by_default("1")
        .used_by({train, batches, eval}),
    flag("--decoder-first-pipeline-num-layers", integer(1, 10'000),
         "Layers on the first stage; the other stages share the rest equally.")
        .also("--num-layers-in-first-pipeline-stage --first-pipeline-num-layers"),
    flag("--decoder-last-pipeline-num-layers", integer(1, 10'000), "Layers on the last stage.")
        .also("--num-layers-in-last-pipeline-stage --last-pipeline-num-layers"),
    flag("--num-virtual-stages-per-pipeline-rank", integer(1, 10'000),
         "Interleave the pipeline: give each stage N separate chunks of layers.")
        .also("--virtual-pipeline-model-parallel-size")
        .used_by({train}),
    flag("--num-layers-per-virtual-pipeline-stage", integer(1, 10'000),
         "Interleave the pipeline, with N layers in each chunk.")
        .used_by({train}),
    flag("--microbatch-group-size-per-virtual-pipeline-stage", integer(1, kMaxBatch),
         "The microbatches that go through one chunk in a row; by default one for each stage.")
        .used_by({train}),
    flag("--pipeline-model-parallel-layout", text("LAYOUT"),
         "Each stage's parts, as in 'Et*3|(tt|)*6mL': embedding, layer, depth of multi-token "
         "prediction and loss. More stages than ranks interleave."),
    toggle("--account-for-embedding-in-pipeline-split",
           "Count the embedding as a layer when the layers are dealt out evenly."),
    toggle("--account-for-loss-in-pipeline-split", "Count the output layer and loss as one too."),
    toggle("--standalone-embedding-stage", "Give the first stage the embedding and no layers."),
    toggle("--tp-comm-overlap",
           "Run the layers' forward products in pieces, which overlap the tensor-parallel links."),
};

constexpr FlagSpec kRecomputation[] = {
    flag("--recompute-granularity", choice("selective|full"),
         "Save memory by running some modules, or whole layers, again in the backward pass."),
    toggle("--recompute-activations", "The same as --recompute-granularity selective."),
    flag("--recompute-modules",
         choice("core_attn|mlp|moe|shared_experts|mla_up_proj|layernorm|moe_act|gdn_norm_out|"
                "gdp_in_proj|gdp_qkv|mhc")
             .list(),
         "Under selective: those modules. The default is core_attn."),
    toggle("--moe-layer-recompute", "Recompute selectively, and add moe to the modules."),
    toggle("--checkpoint-activations", "The same as --recompute-granularity full."),
    flag("--recompute-method", choice("uniform|block"),
         "Under full: recompute all layers in groups of N, or only each chunk's first N.")
        .by_default("uniform"),
    flag("--activations-checkpoint-method", choice("uniform|block"),
         "The same as --recompute-granularity full with this --recompute-method."),
    flag("--recompute-num-layers", integer(1, 10'000), "That N.")
        .by_default("1")
        .also("--checkpoint-num-layers --activations-checkpoint-num-layers"),
    toggle("--distribute-saved-activations",
           "Under full: share each saved input among the tensor-parallel ranks.")
        .also("--partition-activations --distribute-checkpointed-activations"),
};

constexpr FlagSpec kMachine[] = {
    flag("--device", choice("auto|cpu|cuda"),
         "Where to compute; auto takes an NVIDIA GPU if there is one.")
        .by_default("auto"),
    toggle("--deterministic-mode",
           "Makes attention on a GPU repeat to the bit, which is slower; all else always does."),
    flag("--threads", integer(1, 4096), "Threads per rank; by default its share of the cores.")
        .local(),
};

constexpr FlagSpec kLaunch[] = {
    flag("--nproc", integer(1, kMaxRanks), "Start N ranks on this machine.").local(),
    flag("--rank", integer(-1, kMaxRanks), "This process's rank, if no launcher sets it.").local(),
    flag("--world-size", integer(1, kMaxRanks), "The number of ranks, likewise.").local(),
    flag("--local-rank", integer(-1, kMaxRanks), "Its rank on this machine, likewise.").local(),
    flag("--dist-url", text("tcp://HOST:PORT"), "Where rank 0 awaits the others.").local(),
    flag("--distributed-backend", choice("nccl|gloo"),
         "What links GPUs: NCCL unless ranks share one. On CPU, ranks always talk through TCP."),
    flag("--distributed-timeout-minutes", {ValueKind::real, "X", 0, 1e6, true},
         "How long to wait for another rank before the job fails.")
        .by_default("10")
        .local(),
};

constexpr FlagGroup kExecutionGroups[] = {
    {"Precision", {train}, kPrecision},
    {"FP8", {train, eval}, kFp8},
    {"Parallelism", {train, eval}, kParallelism},
    {"Recomputation", {train}, kRecomputation},
    {"Machine", {train, eval, generate, retro, selftest}, kMachine},
    {"Launching ranks", {train, eval, generate}, kLaunch},
};

}  // namespace

std::span<const FlagGroup> execution_flags() { return kExecutionGroups; }

}  // namespace bevatron
