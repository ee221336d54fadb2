#include "config/flags/flag_table.h"
#include "models/options.h"

namespace bevatron {
namespace {

using namespace takes;
using enum Command;

constexpr FlagSpec kSizes[] = {
    flag("--num-layers", integer(1, 10'000), "Transformer layers.").also("--encoder-num-layers"),
    flag("--hidden-size", integer(1, 1 << 18), "Width of the residual stream."),
    flag("--ffn-hidden-size", integer(1, 1 << 20),
         "Width inside the MLP; by default 4 x hidden, or under --swiglu or --geglu 8/3 x hidden "
         "rounded down to a multiple of 64."),
    flag("--num-attention-heads", integer(1, 4096), "Query heads."),
    flag("--kv-channels", integer(1, 1 << 14), "Width of one head; by default hidden / heads."),
    toggle("--group-query-attention", "Let several query heads share one key and value head."),
    flag("--num-query-groups", integer(1, 4096),
         "Key and value heads under --group-query-attention.")
        .by_default("1"),
    flag("--num-key-value-heads", integer(1, 4096),
         "The same as --group-query-attention --num-query-groups N."),
    flag("--max-position-embeddings", integer(1, kMaxLength),
         "The longest sequence that the model takes; by default --seq-length."),
    flag("--make-vocab-size-divisible-by", integer(1, 1 << 16),
         "Pad each shard of the vocabulary to a multiple of N. Padding never affects results.")
        .by_default("128"),
};

constexpr FlagSpec kArchitecture[] = {
    flag("--position-embedding-type", choice("learned_absolute|rope|none|yarn"),
         "How the model sees positions; yarn is rope with YaRN's scaling.")
        .by_default("learned_absolute"),
    toggle("--use-rotary-position-embeddings", "The same as --position-embedding-type rope.")
        .also("--use-llama2-rotary-position-embeddings"),
    toggle("--no-position-embedding",
           "No table of learned positions; valid only beside rope or none, which imply it."),
    flag("--rotary-base", kPositive, "Base of the rotary wavelengths.")
        .by_default("10000")
        .also("--rotary-position-embeddings-theta"),
    flag("--rotary-percent", kUpToOne, "The share of each head's channels that rotates.")
        .by_default("1"),
    toggle("--rotary-interleaved", "Rotate neighbouring channels together, not the two halves."),
    flag("--rotary-seq-len-interpolation-factor", kPositive, "Divide positions by X.")
        .by_default("1"),
    toggle("--use-rope-scaling", "Stretch the long wavelengths as LLaMA 3 does."),
    flag("--rope-scaling-factor", kPositive, "The stretch of --use-rope-scaling.").by_default("8"),
    toggle("--keep-rotary-settings",
           "Confirm that a Megatron checkpoint was trained with the rotary base and factors that "
           "it records.")
        .used_by({train, eval, generate, convert}),
    flag("--normalization", choice("LayerNorm|RMSNorm"), "The kind of every norm.")
        .by_default("LayerNorm"),
    flag("--norm-epsilon", kPositive, "Added under the norm's square root.")
        .by_default("1e-5")
        .also("--layernorm-epsilon"),
    toggle("--apply-layernorm-1p", "Store each norm's gain minus one."),
    toggle("--swiglu", "A gated MLP with SiLU, in place of GELU."),
    toggle("--geglu", "A gated MLP with exact GELU, or beside --openai-gelu with its tanh form."),
    toggle("--quick-geglu", "A gated MLP with x sigmoid(1.702 x)."),
    flag("--activation-func-clamp-value", kPositive,
         "In a gated MLP, keep the gate below X and its factor within +- X."),
    flag("--glu-linear-offset", {ValueKind::real, "X", -kMaxReal, kMaxReal},
         "Then add X to that factor.")
        .by_default("0"),
    toggle("--squared-relu", "Squared ReLU in place of GELU."),
    toggle("--openai-gelu", "GELU's tanh form, which is the default where the MLP has biases."),
    toggle("--use-te-activation-func", "Its tanh form too, where the MLP has GELU at all."),
    toggle("--no-bias-gelu-fusion", "GELU's exact form, which is the default without biases."),
    toggle("--disable-bias-linear", "No biases in attention or the MLP; norms keep theirs."),
    toggle("--add-qkv-bias", "Keep the query, key and value biases under --disable-bias-linear."),
    toggle("--untie-embeddings-and-output-weights", "Give the output layer a matrix of its own."),
    flag("--no-weight-decay-cond-type", choice("apply_wd_to_qk_layernorm"),
         "The same as --apply-wd-to-qk-layernorm."),
    toggle("--use-checkpoint-args",
           "Where flags and the loaded checkpoint disagree on architecture or dropout, take the "
           "checkpoint's. Settings without a flag always come from it."),
};

constexpr FlagSpec kLongContexts[] = {
    flag("--window-size", text("N,0"), "A query sees only itself and the N tokens before it."),
    flag("--window-rotary-base", kPositive,
         "Give the layers with a window this rotary base, and none of the others' scaling."),
    flag("--original-max-position-embeddings", integer(2, kMaxLength),
         "The context that a rotary scaling extends; by default 4096, or for LLaMA 3's 8192.")
        .also("--yarn-original-max-position-embeddings"),
    flag("--rotary-scaling-factor", kPositive, "How much YaRN slows the long wavelengths.")
        .by_default("1"),
    flag("--yarn-beta-fast", kPositive,
         "YaRN keeps the waves that fit the original context X times.")
        .by_default("32"),
    flag("--yarn-beta-slow", kPositive, "It fully slows those that fit it only X times.")
        .by_default("1"),
    toggle("--yarn-correction-range-round-to-int",
           "Widen the range that YaRN blends to whole pairs, as by default."),
    toggle("--no-yarn-correction-range-round-to-int", "Leave that range as it is."),
    flag("--mscale", kNotNegative,
         "YaRN multiplies the rotated channels by 1 + 0.1 X ln(--rotary-scaling-factor).")
        .by_default("1"),
    flag("--mscale-all-dim", kNotNegative, "It divides them by the same term for this X.")
        .by_default("0"),
    flag("--longrope-long-factors", kPositive.list(),
         "LongRoPE: how much each rotary pair slows in a sample longer than the original context."),
    flag("--longrope-short-factors", kPositive.list(), "The same in other samples; by default 1."),
    flag("--dynamic-rope-factor", kPositive,
         "Raise the rotary base with the length of a sample longer than the original context."),
};

constexpr FlagSpec kDeltaNet[] = {
    flag("--experimental-attention-variant", choice("gated_delta_net|gdn"),
         "Give some layers a gated DeltaNet in place of attention; both values mean that."),
    flag(
        "--linear-attention-freq", text("N|LIST"),
        "Every Nth layer keeps attention. In a list such as ([1]*3+[0])*6, 1 is a DeltaNet layer."),
    flag("--linear-num-key-heads", integer(1, 4096), "Its query and key heads.").by_default("16"),
    flag("--linear-num-value-heads", integer(1, 4096), "Its value heads, a multiple of those.")
        .by_default("32"),
    flag("--linear-key-head-dim", integer(1, 512), "Width of a query or key head.")
        .by_default("128"),
    flag("--linear-value-head-dim", integer(1, 1 << 14), "Width of a value head.")
        .by_default("128"),
    flag("--linear-conv-kernel-dim", integer(2, 256), "The tokens that its convolution spans.")
        .by_default("4"),
};

constexpr FlagSpec kLatentAttention[] = {
    toggle("--multi-latent-attention",
           "Compute keys and values from one narrow latent for each token. --qk-layernorm then "
           "norms the latents."),
    flag("--q-lora-rank", integer(1, 1 << 18), "Give the queries a latent too, of this width."),
    flag("--kv-lora-rank", integer(1, 1 << 14), "Width of the latent of keys and values.")
        .by_default("32"),
    flag("--qk-head-dim", integer(1, 1 << 13), "A head's query and key channels without positions.")
        .by_default("128"),
    flag("--qk-pos-emb-head-dim", integer(2, 1 << 13),
         "Its rotary channels, whose key all heads share.")
        .by_default("64"),
    flag("--v-head-dim", integer(1, 1 << 14), "Width of a head's value.").by_default("128"),
    flag("--rope-type", choice("rope|yarn"),
         "Whether those channels follow YaRN's flags; by default they do."),
    flag("--latent-norm-epsilon", kPositive, "For the latents' norms; by default --norm-epsilon."),
};

constexpr FlagSpec kLookAhead[] = {
    flag("--mtp-num-layers", integer(0, kMaxLookAhead),
         "Also train N modules, each of which predicts one token further ahead; 0 drops a "
         "checkpoint's."),
    flag("--mtp-loss-scaling-factor", kNotNegative, "The weight of the mean of their losses.")
        .by_default("0.1"),
    toggle("--mtp-use-repeated-layer", "Use one module for all N depths."),
    toggle("--mtp-detach-heads", "Keep their gradient out of the rest of the model."),
};

constexpr FlagSpec kRandomness[] = {
    flag("--seed", integer(0, 4'294'967'295),
         "Fixes the initial weights, dropout, the order of the data, and sampling.")
        .by_default("1234")
        .used_by({train, batches, eval, generate, retro}),
    flag("--init-method-std", kPositive, "Standard deviation of the initial weights.")
        .by_default("0.02"),
    flag("--hidden-dropout", kBelowOne, "Dropout on the embeddings and on each residual branch.")
        .by_default("0.1"),
    flag("--attention-dropout", kBelowOne, "Dropout on the attention probabilities.")
        .by_default("0.1"),
};

constexpr FlagSpec kUnrecorded[] = {
    flag("--norm-epsilon", kPositive, "Added under the norm's square root.")
        .also("--layernorm-epsilon"),
    flag("--rotary-base", kPositive, "Base of the rotary wavelengths.")
        .also("--rotary-position-embeddings-theta"),
    flag("--rope-scaling-factor", kPositive, "The stretch that the model was trained with."),
    flag("--rotary-seq-len-interpolation-factor", kPositive, "What its positions were divided by."),
    flag("--max-position-embeddings", integer(1, kMaxLength),
         "The longest sequence that the model takes."),
    flag("--vision-num-attention-heads", integer(1, 4096), "The tower's heads."),
    flag("--retro-gpt-chunk-length", integer(1, 1 << 16), "Retro's tokens per chunk.")
        .also("--retro-chunk-length"),
    flag("--retro-attention-gate", kNotNegative,
         "0 makes a Retro model one that retrieves nothing."),
    toggle("--no-load-optim", "Leave out optimizer state that cannot be read."),
};

template <class Field>
FlagSpec option_flag(const ModelOption& option) {
  if (std::is_same_v<Field, bool>) return toggle(option.flag, option.help);
  if (std::is_same_v<Field, LayerSet>) return flag(option.flag, text("N|LIST"), option.help);
  if (std::is_enum_v<Field>) {
    return flag(option.flag, choice(option.choices), option.help)
        .by_default(choice_name(option, 0));
  }
  const ValueType real = option.is_rate ? kBelowOne : kPositive;
  return flag(option.flag,
              std::is_same_v<Field, std::optional<double>> ? real : integer(0, 1 << 26),
              option.help);
}

std::vector<FlagSpec> option_flags() {
  std::vector<FlagSpec> flags;
  visit_model_options([&]<class Field>(const ModelOption& option, Field ModelSpec::*) {
    flags.push_back(option_flag<Field>(option));
  });
  return flags;
}

}  // namespace

std::span<const FlagGroup> model_flags() {
  static const std::vector<FlagSpec> options = option_flags();
  static const FlagGroup groups[] = {
      {"Model size", {train, eval, generate}, kSizes},
      {"Architecture", {train, eval, generate}, kArchitecture},
      {"Options of the layers", {train, eval, generate}, options},
      {"Windows and long contexts", {train, eval, generate}, kLongContexts},
      {"Gated DeltaNet", {train, eval, generate}, kDeltaNet},
      {"Multi-latent attention", {train, eval, generate}, kLatentAttention},
      {"Multi-token prediction", {train}, kLookAhead},
      {"What a Megatron checkpoint leaves open", {convert}, kUnrecorded},
      {"Randomness", {train}, kRandomness},
  };
  return groups;
}

}  // namespace bevatron
