#include "formats/convert.h"

#include <algorithm>

#include "base/numbers.h"
#include "cli/commands/commands.h"
#include "config/execution_settings.h"
#include "config/flags/flag_table.h"
#include "config/hub_names.h"
#include "config/image_settings.h"
#include "config/loading.h"
#include "config/saved_data.h"
#include "config/vocabulary.h"
#include "formats/join.h"
#include "launch/shell_words.h"

namespace bevatron {
namespace {

/// In the order of CheckpointFormat.
constexpr std::string_view kWhatIsWritten[] = {"a native checkpoint", "a Hugging Face model",
                                               "a Megatron checkpoint", "a peft adapter",
                                               "a GGUF model"};

ConvertOptions read_options(const Flags& flags, Findings& findings) {
  ConvertOptions options{.tp = static_cast<int>(*flags.integer("--tensor-model-parallel-size")),
                         .pp = static_cast<int>(*flags.integer("--pipeline-model-parallel-size"))};
  options.ep = static_cast<int>(*flags.integer("--expert-model-parallel-size"));
  options.expert_tp = flags.integer("--expert-tensor-parallel-size");
  options.grouped_experts = flags.has("--moe-grouped-gemm");
  if (flags.has("--to")) {
    options.format = flags.choice<CheckpointFormat>("--to");
  } else {
    findings.missing("--to", "choose hf, megatron, native, peft or gguf");
  }
  findings.at_most_one_of({"--dtype", "--bf16", "--fp16"});
  const std::string dtype = flags.text("--dtype");
  options.q8_0 = dtype == "q8_0";
  if (dtype == "fp32" || dtype == "f32") options.dtype = DType::f32;
  if (dtype == "bf16" || flags.has("--bf16")) options.dtype = DType::bf16;
  if (dtype == "fp16" || dtype == "f16" || flags.has("--fp16")) options.dtype = DType::f16;
  options.max_shard_bytes = flags.integer("--max-shard-bytes").value_or(options.max_shard_bytes);
  options.overwrite = flags.has("--overwrite");
  if (flags.has("--transformer-impl"))
    options.local_layers = flags.text("--transformer-impl") == "local";
  options.vocab_multiple = flags.integer("--make-vocab-size-divisible-by");
  options.optimizer = !flags.has("--no-save-optim");
  options.allow_differences = flags.has("--allow-differences");
  return options;
}

/// Nothing if it depends on a DeepSpeed file that can no longer be read.
std::optional<DType> read_saved_precision(const Flags& saved) {
  if (saved.has("--bf16")) return DType::bf16;
  if (saved.has("--fp16")) return DType::f16;
  try {
    Findings ignored(saved);
    return read_dtype(saved, read_deepspeed_file(saved, ignored), ignored);
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// What the command that a checkpoint records tells of its run.
RunFacts read_run_facts(const TrainingState& state) {
  RunFacts facts{.planned_samples = planned_length(state)};
  if (state.flags.empty()) return facts;
  const Flags saved(Command::train, state.flags);
  const auto was_given = [&](std::string_view name, const std::vector<std::string>& values) {
    return std::ranges::any_of(saved.given(), [&](const Flags::Given& given) {
      return given.spec->name == name && given.values == values;
    });
  };
  if (was_given("--transformer-impl", {"local"}) && !was_given("--use-legacy-models", {})) {
    facts.local_layers = true;
  }
  facts.precision = read_saved_precision(saved);
  return facts;
}

/// Whether the rows past the model's own tokenizer are what Megatron pads it with, at some TP size.
bool has_only_padding_left(const CheckpointInfo& info) {
  if (!info.vocab_may_be_padded || !info.tokenizer) return false;
  const int64_t ids = make_tokenizer(*info.tokenizer)->vocab_size();
  for (int64_t tp = 1; tp <= 64; ++tp) {
    if (round_up(ids, info.model.vocab_multiple * tp) == info.model.vocab_size) return true;
  }
  return false;
}

}  // namespace

int run_convert(const Flags& flags) {
  const Log log = Log::console();
  Findings findings(flags);
  if (!flags.has("--save")) findings.missing("--save", "name the folder to write");
  ConvertOptions options = read_options(flags, findings);
  Source source = read_required_source(flags, findings, log);
  if (names_tokenizer(flags)) {
    options.tokenizer = read_vocabulary(flags, source.info(), findings).spec;
  } else if ((holds_only_weights(options.format) || options.vocab_multiple) &&
             has_only_padding_left(*source.info())) {
    // Otherwise those rows stay, since they are part of the loss of a run that goes on.
    options.tokenizer = source.info()->tokenizer;
  }
  if (const std::string& fault = source.info()->optimizer_fault;
      !fault.empty() && !holds_only_weights(options.format) && options.optimizer &&
      !flags.has("--no-load-optim") && !flags.has("--vision-tower")) {
    findings.problem(
        "the optimizer state in {} cannot be read: {}. Add --no-load-optim to convert the rest",
        source.info()->folder.string(), fault);
  }
  if (flags.has("--vision-tower") && findings.clean()) {
    const Path tower =
        locate("--vision-tower", flags.text("--vision-tower"), FolderUse::encoder, findings);
    source.checkpoint = join_tower(std::move(source.checkpoint), tower, log);
  }
  if (const auto& vision = source.checkpoint->info().model.vision) {
    options.image_format = read_image_format(flags, *vision, {}, source.info(), findings);
  } else {
    findings.idle_without("an image model",
                          {"--use-tiling", "--max-num-tiles", "--use-thumbnail", "--use-tile-tags",
                           "--image-tag-type", "--tokenizer-prompt-format"});
  }
  if (const TrainingState* state = source.resumed()) options.run = read_run_facts(*state);
  findings.finish(log);
  const Path target = flags.text("--save");
  const LoadingAdvice advice = convert_checkpoint(*source.checkpoint, target, options, log);
  const Path written = options.format == CheckpointFormat::gguf ? gguf_file_for(target) : target;
  log.info("Wrote {} to {}.", kWhatIsWritten[static_cast<size_t>(options.format)],
           written.string());
  if (!advice.flags.empty()) log.info("{}\n  {}", advice.text, join_for_shell(advice.flags));
  return 0;
}

}  // namespace bevatron
