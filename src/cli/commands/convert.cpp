#include "checkpoint/convert.h"

#include "checkpoint/join.h"
#include "cli/commands/commands.h"
#include "cli/config/image_settings.h"
#include "cli/config/loading.h"
#include "cli/config/saved_data.h"
#include "cli/config/vocabulary.h"

namespace bevatron {
namespace {

ConvertOptions read_options(const Flags& flags, Findings& findings) {
  ConvertOptions options{.tp = static_cast<int>(*flags.integer("--tensor-model-parallel-size")),
                         .pp = static_cast<int>(*flags.integer("--pipeline-model-parallel-size"))};
  if (flags.has("--to")) {
    options.format = flags.choice<CheckpointFormat>("--to");
  } else {
    findings.missing("--to", "choose hf, megatron or native");
  }
  findings.at_most_one_of({"--dtype", "--bf16", "--fp16"});
  if (flags.has("--dtype")) options.dtype = flags.choice<DType>("--dtype");
  if (flags.has("--bf16")) options.dtype = DType::bf16;
  if (flags.has("--fp16")) options.dtype = DType::f16;
  options.max_shard_bytes = flags.integer("--max-shard-bytes").value_or(options.max_shard_bytes);
  options.overwrite = flags.has("--overwrite");
  return options;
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
  }
  if (flags.has("--vision-tower") && findings.clean()) {
    source.checkpoint = join_tower(std::move(source.checkpoint), flags.text("--vision-tower"), log);
  }
  if (const auto& vision = source.checkpoint->info().model.vision) {
    options.image_format = read_image_format(flags, *vision, {}, source.info(), findings);
  } else {
    findings.idle_without("an image model",
                          {"--use-tiling", "--max-num-tiles", "--use-thumbnail", "--use-tile-tags",
                           "--image-tag-type", "--tokenizer-prompt-format"});
  }
  if (const TrainingState* state = source.resumed())
    options.planned_samples = planned_length(*state);
  findings.finish(log);
  convert_checkpoint(*source.checkpoint, flags.text("--save"), options, log);
  return 0;
}

}  // namespace bevatron
