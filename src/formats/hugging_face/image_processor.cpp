// Reads the settings of transformers' image processors, as its classes for Pillow apply them.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "checkpoint/folders.h"
#include "checkpoint/settings.h"
#include "formats/hugging_face/config_fields.h"
#include "formats/hugging_face/vision.h"
#include "models/vision/presets.h"

namespace bevatron::hugging_face {
namespace {

constexpr int64_t kMostTiles = 1 << 10;

/// `published` stands for the code that comes with InternVL and NVLM, which always stretches
/// images.
enum class ProcessorClass { clip, siglip, llava, got_ocr, published };

std::optional<JsonField> find_image_processor(const Path& folder) {
  if (const Path file = folder / kProcessorName; is_present(file)) {
    if (auto nested = JsonField::read(file).find("image_processor")) return nested;
  }
  if (const Path file = folder / kImageProcessorName; is_present(file))
    return JsonField::read(file);
  return std::nullopt;
}

ProcessorClass read_class(const JsonField& processor, const ModelConfig& config) {
  const VisionConfig& vision = config.model.vision.value();
  const bool is_whole = vision.has_projector();
  if (vision.tower.kind == TowerKind::internvit &&
      (config.layout != VisionLayout::internvl || !is_whole)) {
    return ProcessorClass::published;
  }
  auto field = processor.find("image_processor_type");
  if (!field) field = processor.find("feature_extractor_type");
  if (!field) {
    if (config.layout == VisionLayout::internvl) return ProcessorClass::got_ocr;
    if (is_whole) return ProcessorClass::llava;
    return vision.tower.kind == TowerKind::clip ? ProcessorClass::clip : ProcessorClass::siglip;
  }
  constexpr std::array kStems{"CLIP", "Siglip", "Llava", "GotOcr2"};
  const auto name = field->as<std::string>();
  for (size_t index = 0; index < kStems.size(); ++index) {
    const auto kind = static_cast<ProcessorClass>(index);
    if ((kind == ProcessorClass::got_ocr) != (config.layout == VisionLayout::internvl)) continue;
    for (const char* ending :
         {"ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor"}) {
      if (name == std::string(kStems[index]) + ending) return kind;
    }
  }
  field->refuse(config.layout == VisionLayout::internvl
                    ? "only GotOcr2ImageProcessor is supported for InternVL"
                    : "only the image processors of CLIP, Siglip and Llava are supported");
}

/// A null takes the place of the class's default, and Python holds it false.
bool is_on(const JsonField& processor, std::string_view key, bool usually) {
  return processor.get(key, usually && !processor.has(key));
}

/// One number for all channels, or one for each.
PerChannel read_per_channel(const JsonField& field) {
  if (field.is_list()) return parse_per_channel(field);
  const auto value = field.as<double>();
  return {value, value, value};
}

/// The processor computes (level * rescale_factor - mean) / std, and we (level / 255 - mean) / std.
/// False if our mean is therefore not its own.
bool read_normalization(const JsonField& processor, ProcessorClass kind, ImageFormat& format) {
  const bool normalizes = is_on(processor, "do_normalize", true);
  if (!normalizes) {
    format.mean.fill(0);
    format.deviation.fill(1);
  } else {
    if (kind != ProcessorClass::published) {
      const TowerKind usual = kind == ProcessorClass::siglip ? TowerKind::siglip : TowerKind::clip;
      normalize_as_usual(usual, format);
    }
    if (const auto mean = processor.find("image_mean")) format.mean = read_per_channel(*mean);
    if (const auto deviation = processor.find("image_std")) {
      format.deviation = read_per_channel(*deviation);
      if (std::ranges::min(format.deviation) <= 0) deviation->refuse("each must be above 0");
    }
  }
  const double white =
      255 *
      (is_on(processor, "do_rescale", true) ? positive(processor, "rescale_factor", 1.0 / 255) : 1);
  if (std::abs(white - 1) < 1e-9) return normalizes;
  for (double& mean : format.mean) mean /= white;
  for (double& deviation : format.deviation) deviation /= white;
  return false;
}

struct ProcessorSize {
  int64_t height = 0;
  int64_t width = 0;
  bool of_shorter_side = false;  ///< Then both are that, and the image keeps its proportions.
};

/// Older files have a number, which is a square unless `number_is_shorter_side`.
ProcessorSize read_size(const JsonField& field, bool number_is_shorter_side) {
  const auto pixels = [](const JsonField& side) { return side.integer_in(1, kMaxResizedSide); };
  if (field.is_list()) {
    const std::vector<JsonField> sides = field.items();
    if (sides.size() != 2) field.refuse("it must be [height, width]");
    return {pixels(sides[0]), pixels(sides[1])};
  }
  try {
    field.as<double>();
  } catch (const Error&) {
    field.expect_only({"height", "width", "shortest_edge"});
    const auto side = field.find("shortest_edge");
    if (side) return {pixels(*side), pixels(*side), true};
    return {pixels(field["height"]), pixels(field["width"])};
  }
  return {pixels(field), pixels(field), number_is_shorter_side};
}

void expect_tile(const JsonField& processor, std::string_view key, const Tiling& tiling) {
  const auto field = processor.find(key);
  if (!field) return;
  const ProcessorSize size = read_size(*field, false);
  if (size.height == tiling.tile_height && size.width == tiling.tile_width) return;
  field->refuse(fmt::format("the tower reads {} x {} pixels; make it that", tiling.tile_height,
                            tiling.tile_width));
}

/// The steps are padding to a square, resizing and cropping. A size that is absent is the tile's.
void read_geometry(const JsonField& processor, ProcessorClass kind, Tiling& tiling,
                   Resizing& resizing) {
  expect_flag(processor, "do_resize", true);
  expect_flag(processor, "use_square_size", false);
  const bool pads = processor.get("do_pad", false);
  resizing.pad_to_square = pads && kind == ProcessorClass::llava;
  // Other classes pad the finished tile, up to that size.
  if (pads && kind != ProcessorClass::llava) expect_tile(processor, "pad_size", tiling);

  const bool usually_crops = kind == ProcessorClass::clip || kind == ProcessorClass::llava;
  const bool crops =
      kind != ProcessorClass::got_ocr && is_on(processor, "do_center_crop", usually_crops);
  if (crops) expect_tile(processor, "crop_size", tiling);
  const auto field = processor.find("size");
  if (!field) {
    tiling.center_crop = crops;
    return;
  }
  const ProcessorSize size =
      read_size(*field, !is_on(processor, "default_to_square", kind == ProcessorClass::got_ocr));
  const bool is_tile = size.height == tiling.tile_height && size.width == tiling.tile_width;
  tiling.center_crop = size.of_shorter_side && !resizing.pad_to_square;
  if (!crops && (!is_tile || tiling.center_crop)) {
    field->refuse(fmt::format("without a centre crop it must be the tower's height {} and width {}",
                              tiling.tile_height, tiling.tile_width));
  }
  if (size.height < tiling.tile_height || size.width < tiling.tile_width) {
    field->refuse(fmt::format("it must not be below the crop of {} x {} pixels", tiling.tile_height,
                              tiling.tile_width));
  }
  if (is_tile) return;
  resizing.height = size.height;
  resizing.width = size.width;
}

void read_processor(const JsonField& processor, ProcessorClass kind, ImageFormat& format) {
  const bool has_own_mean = read_normalization(processor, kind, format);
  Resizing resizing;
  if (const auto filter = processor.find("resample")) {
    resizing.filter =
        static_cast<ResizeFilter>(filter->integer_in(0, static_cast<int>(ResizeFilter::hamming)));
  }
  if (kind != ProcessorClass::published) read_geometry(processor, kind, format.tiling, resizing);
  if (resizing.pad_to_square && (!has_own_mean || !is_colour(format.mean))) {
    processor["do_pad"].refuse(
        "that is supported only with do_normalize, a rescale_factor of 1/255 and an image_mean "
        "from 0 to 1");
  }
  if (resizing != Resizing()) format.resizing = resizing;
}

void expect_one_tile_at_least(const JsonField& owner, std::string_view key) {
  if (owner.get(key, 1) != 1) owner[key].refuse("only 1 is supported");
}

/// InternVL's processor tiles images whatever its crop_to_patches says.
void read_grid(const JsonField& model, const std::optional<JsonField>& processor,
               VisionLayout layout, Tiling& tiling) {
  constexpr int64_t kUsualTiles = 12;
  if (layout == VisionLayout::internvl && processor) {
    expect_one_tile_at_least(*processor, "min_patches");
    const auto most = processor->find("max_patches");
    tiling.max_tiles = most ? most->integer_in(1, kMostTiles) : kUsualTiles;
    tiling.thumbnail = tiling.max_tiles > 1;
    return;
  }
  expect_flag(model, "pad2square", false);
  if (!model.get("dynamic_image_size", false)) return;
  expect_one_tile_at_least(model, "min_dynamic_patch");
  tiling.max_tiles = model["max_dynamic_patch"].integer_in(1, kMostTiles);
  tiling.thumbnail = tiling.max_tiles > 1 && model.get("use_thumbnail", true);
}

}  // namespace

ImageFormat read_image_format(const ModelConfig& config, const Path& folder) {
  ImageFormat format = standard_image_format(config.model.vision.value());
  const std::optional<JsonField> processor = find_image_processor(folder);
  if (processor) read_processor(*processor, read_class(*processor, config), format);
  if (config.layout == VisionLayout::llava || !config.model.vision->has_projector()) return format;

  read_grid(JsonField::read(folder / kConfigName), processor, config.layout, format.tiling);
  format.tile_tags = config.layout == VisionLayout::nvlm;
  format.before_image = format.tile_tags ? "<Image>" : "<img>";
  format.after_image = format.tile_tags ? "</Image>" : "</img>";
  // InternVL's code writes conversations in ChatML for Qwen2.
  if (config.family->model_type.starts_with("qwen")) format.prompt_format = "qwen2p0";
  return format;
}

}  // namespace bevatron::hugging_face
