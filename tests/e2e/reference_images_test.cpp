// Megatron's own grids, pixels, merges and samples.

#include <nlohmann/json.hpp>

#include <numeric>

#include "base/json.h"
#include "checkpoint/safetensors.h"
#include "data/images/decode.h"
#include "data/multimodal/sample_encoder.h"
#include "models/vision/presets.h"
#include "support/files.h"
#include "support/images.h"
#include "tensor/host.h"

namespace bevatron::test {
namespace {

Path reference(std::string_view name) { return shared_path("reference/nvlm") / name; }

TEST(ReferenceImages, Grids) {
  SKIP_WITHOUT_SHARED();
  const Json cases = read_json_file(reference("tiling.json"))["cases"];
  ASSERT_EQ(cases.size(), 76);
  for (const Json& one : cases) {
    const TileGrid grid = choose_grid(
        one["width"], one["height"],
        {one["tile_size"], one["tile_size"], one["max_num_tiles"], one["use_thumbnail"]});
    EXPECT_EQ(Json({grid.cols, grid.rows, grid.tiles()}),
              Json({one["cols"], one["rows"], one["num_tiles"]}))
        << one;
  }
}

/// With one patch a tile, its values lie as channel, row, column.
std::vector<float> tile_values(std::string_view image_name, ImageFormat format, int64_t max_tiles) {
  format.tiling = {28, 28, max_tiles, true};
  format.patch = 28;
  const Image image = read_image(reference(image_name));
  std::vector<float> values;
  const TileGrid grid = choose_grid(image.width(), image.height(), format.tiling);
  for (const Tensor& tile : TileCutter(format).cut(image, grid)) {
    values.insert(values.end(), tile.values<float>().begin(), tile.values<float>().end());
  }
  return values;
}

TEST(ReferenceImages, Pixels) {
  SKIP_WITHOUT_SHARED();
  const SafetensorsReader file(reference("pixels.safetensors"));
  for (const std::string name : {"wide", "tall"}) {
    const Tensor expected = file.read(name + ".tiles_u8");
    const auto levels = tile_values(name + ".png", {.mean = {}, .deviation = {1, 1, 1}}, 6);
    ASSERT_EQ(std::ssize(levels), expected.count());
    for (int64_t at = 0; at < expected.count(); ++at) {
      ASSERT_EQ(std::round(levels[at] * 255),
                element(expected, at / 2352 * 784 + at % 784, at / 784 % 3));
    }
  }
  for (const auto& [name, kind] : {std::pair{"wide", TowerKind::internvit},
                                   {"tall", TowerKind::internvit},
                                   {"wide", TowerKind::clip},
                                   {"wide", TowerKind::siglip}}) {
    const Tensor expected = file.read(fmt::format("{}.{}", name, name_of(kind)));
    const VisionConfig vision{{.kind = kind, .tile_height = 28, .tile_width = 28, .patch = 28}};
    const auto values = tile_values(fmt::format("{}.png", name), standard_image_format(vision),
                                    kind == TowerKind::internvit ? 6 : 1);
    ASSERT_EQ(std::ssize(values), expected.count());
    for (size_t at = 0; at < values.size(); ++at)
      ASSERT_NEAR(values[at], expected.values<float>()[at], 1e-6);
  }
}

/// Transparency, 16 bits and an EXIF orientation differ on purpose. The palette has a clear colour.
TEST(ReferenceImages, DecodedFiles) {
  SKIP_WITHOUT_SHARED();
  const SafetensorsReader file(reference("pixels.safetensors"));
  for (const std::string name : {"palette.png", "cmyk.jpg"}) {
    const Tensor expected = file.read("decoded." + name);
    const Image image = read_image(reference(name));
    ASSERT_EQ(image.width() * image.height(), expected.rows());
    int64_t compared = 0;
    for (int64_t at = 0; at < expected.count(); ++at) {
      const uint8_t* pixel = image.at(at / 3 / image.width(), at / 3 % image.width());
      if (name == "palette.png" && std::count(pixel, pixel + 3, 255) == 3) continue;
      ASSERT_NEAR(pixel[at % 3], element(expected, at / 3, at % 3), name == "cmyk.jpg" ? 3 : 0)
          << name;
      ++compared;
    }
    EXPECT_GT(compared, expected.count() / 2);
  }
}

/// Rows are not filled here, so what the reference has beyond a row's end must be filler.
void expect_merged_row(const Json& one, size_t row, const Sample& sample, int first_tile) {
  std::vector<int32_t> embeddings = sample.tokens;
  for (const ImageTile& tile : sample.tiles) {
    const auto first = embeddings.begin() + tile.first_token;
    std::iota(first, first + tile.token_count, 1000 + 100 * first_tile++);
  }
  const size_t length = one["out_embeddings"][row].size();
  ASSERT_LE(embeddings.size(), length);
  embeddings.resize(length);
  EXPECT_EQ(Json(embeddings), one["out_embeddings"][row]);
  std::vector<float> mask = sample.loss_mask;
  mask.resize(length);
  EXPECT_EQ(Json(mask), one["out_loss_mask"][row]);
  for (size_t at = 0; at < length; ++at) {
    EXPECT_TRUE(mask[at] == 0 || sample.labels[at] == one["out_labels"][row][at]) << at;
  }
}

TEST(ReferenceImages, Merges) {
  SKIP_WITHOUT_SHARED();
  const Json cases = read_json_file(reference("merge.json"))["cases"];
  ASSERT_EQ(cases.size(), 10);
  for (const Json& one : cases) {
    SCOPED_TRACE(one["name"].dump());
    TileLayout layout{99, one["embeddings_per_tile"]};
    if (!one["tile_tags"].is_null()) one["tile_tags"].get_to(layout.tags);
    const auto all_counts = one["num_tiles"].get<std::vector<int64_t>>();
    std::span counts(all_counts);
    int tiles = 0;
    for (size_t row = 0; row < one["tokens"].size(); ++row) {
      MarkedText text{one["tokens"][row].get<std::vector<int32_t>>(), {false}};
      for (const Json& weight : one["loss_mask"][row]) text.trained.push_back(weight == 1);
      const auto images = std::ranges::count(text.ids, layout.marker);
      const Sample sample =
          merge_images(text, counts.first(images), layout, one["decoder_seq_length"]);
      expect_merged_row(one, row, sample, tiles);
      counts = counts.subspan(images);
      tiles += static_cast<int>(sample.tiles.size());
    }
  }
}

/// The script's format over bytes, with each tile's tag counted among its embeddings.
ImageFormat seed_format() {
  return {.tiling = {448, 448, 6, true},
          .embeddings_per_tile = 261,
          .before_image = "<Image>",
          .after_image = "</Image>",
          .prompt_format = "qwen2p0"};
}

std::string blank_png(const Json& size) {
  const uint32_t width = size[0];
  const uint32_t height = size[1];
  return png_file(width, height, 1, 0, std::string(size_t{height} * (1 + (width + 7) / 8), '\0'));
}

Sample encode_case(const Json& one) {
  const Json& fields = one["fields"];
  DatasetEntry dataset{.field_map = {{"image", "*"}, {"images", "*"}}};
  for (const auto type : {SampleType::question, SampleType::multiple_choice}) {
    if (one["type"] == name_of(type)) dataset.type = type;
  }
  TarSample sample{.members = {{"json", fields.dump()}}};
  for (const auto& field : fields.items())
    dataset.field_map.emplace(field.key(), "json[" + field.key() + "]");
  for (const Json& size :
       fields.contains("image") ? Json::array({fields["image"]}) : fields["images"]) {
    sample.members.push_back({"png", blank_png(size)});
  }
  const Dialogue dialogue =
      make_dialogue(dataset, one["key"].get<std::string>(), sample, PromptBook(Path()), {});
  return SampleEncoder(seed_format(), {}).encode(dialogue, {3200}, false).sample;
}

TEST(ReferenceImages, Samples) {
  SKIP_WITHOUT_SHARED();
  const Json cases = read_json_file(reference("samples.json"))["cases"];
  ASSERT_EQ(cases.size(), 12);
  for (const Json& one : cases) {
    SCOPED_TRACE(one["name"].dump());
    if (one.contains("rejected")) {
      EXPECT_THROW(encode_case(one), Error);
      continue;
    }
    std::string expected = one["text"];
    for (const size_t tiles : one["num_tiles"]) {
      expected.replace(expected.find(kImageMarker), kImageMarker.size(), tiles * 261, '\0');
    }
    const Sample sample = encode_case(one);
    EXPECT_EQ(std::string(sample.tokens.begin(), sample.tokens.end()), expected);
  }
}

TEST(ReferenceImages, TileBudgets) {
  SKIP_WITHOUT_SHARED();
  const Json cases = read_json_file(reference("samples.json"))["tile_budget"];
  ASSERT_EQ(cases.size(), 18);
  const SampleEncoder encoder({.tiling = seed_format().tiling, .embeddings_per_tile = 261}, {});
  for (const Json& one : cases) {
    const std::string image = blank_png(one["image"]);
    // The marker, the question and the end token are three more.
    const std::string answer(one["text_tokens"].get<size_t>() - 3, 'a');
    const Dialogue dialogue{
        {{Role::user, "<image>?"}, {Role::assistant, answer}}, {image}, true, true};
    const Sample sample = encoder.encode(dialogue, {3200}, false).sample;
    EXPECT_EQ(sample.tiles.size(), one["num_tiles"]) << one;
    EXPECT_EQ(sample.tokens.size(), std::min(one["merged_length"].get<int>(), 3200)) << one;
  }
}

}  // namespace
}  // namespace bevatron::test
