#include "config/image_settings.h"

#include <algorithm>

#include "config/instruction_settings.h"
#include "config/template_settings.h"
#include "data/energon/catalog.h"
#include "data/io/indexed_dataset.h"
#include "data/sources/image_source.h"
#include "models/vision/presets.h"

namespace bevatron {
namespace {

constexpr std::string_view kPromptFormat = "--tokenizer-prompt-format";
/// With the tokenizers of NVLM's language models.
constexpr int64_t kTileTagTokens = 5;

void read_image_tags(ImageFormat& format, const Flags& flags, Findings& findings) {
  if (!flags.has("--image-tag-type")) return;
  const std::string type = flags.text("--image-tag-type");
  const std::string name = type == "nvlm" ? "Image" : "img";
  format.before_image = type.empty() ? "" : fmt::format("<{}>", name);
  format.after_image = type.empty() ? "" : fmt::format("</{}>", name);
  if (!type.empty() && type != "nvlm" && type != "internvl") {
    findings.problem("--image-tag-type {} must be nvlm, internvl or empty", type);
  }
}

void read_wording(ImageFormat& format, const Flags& flags, const Vocabulary& vocabulary,
                  const CheckpointInfo* saved, Findings& findings) {
  const bool has_templates = flags.command() != Command::convert;
  if (has_templates) findings.at_most_one_of({kPromptFormat, "--sft-template"});
  if (has_templates && flags.has("--chat-template-kwargs") && !flags.has("--sft-template")) {
    findings.problem("for an image model, --chat-template-kwargs needs --sft-template; add it");
  }
  if (flags.has(kPromptFormat)) {
    format.prompt_format = flags.text(kPromptFormat);
    format.chat_template = {};
  } else if (has_templates && flags.has("--sft-template") && !vocabulary.assumed) {
    format.prompt_format.clear();
    format.chat_template =
        read_chat_template(flags, vocabulary, saved, false, findings).value_or(ChatTemplate());
  } else if (format.prompt_format.empty() && !flags.is_faulty(kPromptFormat) &&
             flags.text("--tokenizer-type") == "MultimodalTokenizer") {
    findings.problem("MultimodalTokenizer needs a {}, such as qwen2p0", kPromptFormat);
  }
  if (format.prompt_format == "nvlm-yi-34b") format.last_tile_tag = "<tile_global>";
}

bool describes_run(const Flags& flags) {
  const Command command = flags.command();
  return flags.has(kPromptFormat) &&
         (command == Command::train || command == Command::batches || command == Command::plan);
}

void check_text_run(const Flags& flags, bool has_vision, Findings& findings) {
  if (flags.has("--num-workers")) {
    findings.note("no effect: --num-workers (only images are read on several threads)");
  }
  findings.idle_without("image data",
                        {"--prompt-path", "--dataloader-seq-length", "--dataloader-save"});
  if (has_vision) {
    findings.note("the data is text alone, so the vision tower sees nothing");
    return;
  }
  constexpr std::string_view kAdvice = "add --vision-model-type, or --load such a model";
  for (const std::string_view flag : {"--use-tiling", "--use-tile-tags", "--image-tag-type",
                                      "--tokenizer-prompt-format", "--decoder-seq-length"}) {
    if (flags.has(flag)) findings.problem("{} is for image models; {}", flag, kAdvice);
  }
  for (const std::string& path : flags.list("--data-path")) {
    if (is_energon_path(path)) findings.problem("--data-path {} holds images; {}", path, kAdvice);
  }
  if (flags.text("--dataloader-type") == "external") {
    findings.problem("--dataloader-type external is for image data; use single or cyclic");
  }
}

bool names_text_data(const Flags& flags, const TextFiles& data) {
  const auto is_tokens = [](const Path& prefix) { return find_dataset(prefix).has_value(); };
  const auto has_tokens = [&](const Blend& blend) {
    return std::ranges::any_of(blend.prefixes, is_tokens);
  };
  return flags.has("--mock-data") || reads_instructions(flags) || has_tokens(data.blend) ||
         std::ranges::any_of(data.part_blends, has_tokens);
}

void check_image_run(const Flags& flags, const PretrainingDataConfig& data,
                     const ImageFormat& format, Findings& findings) {
  if (data.blend.prefixes.size() > 1 || flags.has("--train-data-path") ||
      flags.has("--valid-data-path") || flags.has("--test-data-path")) {
    findings.problem(
        "image data is one --data-path; blend several data sets, and name their splits, in a "
        "metadataset's YAML file");
  }
  for (const std::string_view flag : {"--reset-position-ids", "--reset-attention-mask"}) {
    if (flags.has(flag)) findings.problem("{} does not go with image data; remove it", flag);
  }
  std::string idle;
  for (const std::string_view flag :
       {"--split", "--eod-mask-loss", "--no-data-sharding", "--data-cache-path"}) {
    if (flags.has(flag)) idle.append(idle.empty() ? "" : ", ").append(flag);
  }
  if (data.order.cyclic) idle.append(idle.empty() ? "" : ", ").append("--dataloader-type cyclic");
  if (!idle.empty()) findings.note("no effect: {} (image data has its own splits and order)", idle);

  const Tiling& tiling = format.tiling;
  const int64_t tiles = tiling.max_tiles + (tiling.thumbnail && tiling.max_tiles > 1 ? 1 : 0);
  const int64_t per_tile = format.embeddings_per_tile + (format.tile_tags ? kTileTagTokens : 0);
  if (data.seq_length > 0 && data.seq_length <= tiles * per_tile) {
    findings.problem(
        "--decoder-seq-length {} must exceed the {} tokens of one image ({} tiles of {}); raise "
        "it, or lower --max-num-tiles",
        data.seq_length, tiles * per_tile, tiles, per_tile);
  }
}

Path image_path(const TextFiles& files) {
  return files.blend.prefixes.empty() ? Path() : files.blend.prefixes.front();
}

}  // namespace

Tiling read_tiling(const Flags& flags, Tiling tiling, Findings& findings) {
  if (!flags.has("--use-tiling") && tiling.max_tiles == 1) {
    findings.idle_without("--use-tiling", {"--max-num-tiles", "--use-thumbnail"});
    return tiling;
  }
  tiling.max_tiles = flags.integer("--max-num-tiles").value_or(tiling.max_tiles);
  tiling.thumbnail = tiling.thumbnail || flags.has("--use-thumbnail");
  tiling.center_crop = false;
  if (tiling.tile_height != tiling.tile_width) {
    findings.problem("--use-tiling needs square tiles, but --img-h is {} and --img-w {}",
                     tiling.tile_height, tiling.tile_width);
  }
  return tiling;
}

ImageFormat read_image_format(const Flags& flags, const VisionConfig& vision,
                              const Vocabulary& vocabulary, const CheckpointInfo* saved,
                              Findings& findings) {
  const ImageFormat standard = standard_image_format(vision);
  const bool has_saved = saved != nullptr && saved->image_format;
  ImageFormat format = has_saved ? *saved->image_format : standard;
  if (describes_run(flags)) {
    format = {.tiling = {.center_crop = format.tiling.center_crop},
              .mean = format.mean,
              .deviation = format.deviation,
              .resizing = format.resizing};
  }
  format.tiling.tile_height = standard.tiling.tile_height;
  format.tiling.tile_width = standard.tiling.tile_width;
  format.patch = standard.patch;
  format.embeddings_per_tile = standard.embeddings_per_tile;

  format.tiling = read_tiling(flags, format.tiling, findings);
  if (format.resizing && (flags.has("--use-tiling") || format.tiling.max_tiles > 1)) {
    format.resizing = Resizing{format.resizing->filter};
  }
  format.tile_tags = format.tile_tags || flags.has("--use-tile-tags");
  read_image_tags(format, flags, findings);
  read_wording(format, flags, vocabulary, saved, findings);
  if (has_saved && format != *saved->image_format) {
    findings.note(
        "tiles, tags or prompt format follow the flags, and differ from those saved in {}",
        saved->folder.string());
  }
  return format;
}

bool reads_images(const DataRequest& request, const TextFiles& files) {
  return request.vision && !names_text_data(request.flags, files);
}

PerPart<double> image_splits(const TextFiles& files, Findings& findings) {
  PerPart<double> present{1, 1, 1};
  if (!findings.clean()) return present;
  try {
    for (size_t part = 1; part < present.size(); ++part) {
      if (read_catalog(image_path(files), kSplitNames[part]).empty()) present[part] = 0;
    }
  } catch (const Error& error) {
    findings.failure(error.what());
  }
  return present;
}

std::shared_ptr<const DataSource> read_image_source(const DataRequest& request, RunData& data) {
  const Flags& flags = request.flags;
  Findings& findings = request.findings;
  if (!reads_images(request, data.text)) {
    check_text_run(flags, request.vision.has_value(), findings);
    return nullptr;
  }
  const ImageFormat& format = data.image_format.value();
  check_image_run(flags, data.text, format, findings);
  if (format.prompt_format.empty() && format.chat_template == ChatTemplate() &&
      !flags.has("--sft-template")) {
    findings.note("turns are joined without any wording; see {} and --sft-template", kPromptFormat);
  }
  const RunSchedule* schedule = request.schedule;
  return image_source({.path = image_path(data.text),
                       .prompt_file = flags.text("--prompt-path"),
                       .format = format,
                       .tokenizer = request.vocabulary.spec,
                       .max_text_tokens = flags.integer("--dataloader-seq-length").value_or(0),
                       .workers = std::max(static_cast<int>(*flags.integer("--num-workers")), 1),
                       .validation_samples =
                           schedule != nullptr ? schedule->eval_iters * schedule->eval_batch() : 0,
                       .loader_folder = flags.text("--dataloader-save")});
}

}  // namespace bevatron
