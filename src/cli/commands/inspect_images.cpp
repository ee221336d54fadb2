#include "cli/commands/inspect_images.h"

#include <nlohmann/json.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <thread>

#include "base/json.h"
#include "base/standard_output.h"
#include "config/image_settings.h"
#include "data/images/decode.h"
#include "data/images/tiling.h"
#include "data/multimodal/verify.h"

namespace bevatron {
namespace {

/// By its first bytes or, so that a broken one is called so, by its name.
bool is_image_file(const Path& path) {
  if (std::error_code ignored; !is_regular_file(path, ignored)) return false;
  constexpr std::array kExtensions{".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tiff"};
  std::array<char, 12> start{};
  File::open_for_reading(path).read_some(std::as_writable_bytes(std::span(start)));
  return image_extension({start.data(), start.size()}) ||
         std::ranges::count(kExtensions, path.extension().string()) > 0;
}

std::string describe_image(const Flags& flags, const Path& path) {
  Findings findings(flags);
  const Tiling tiling = read_tiling(
      flags, {.tile_height = *flags.integer("--img-h"), .tile_width = *flags.integer("--img-w")},
      findings);
  findings.finish(Log::diagnostics());
  const Image image = read_image(path);
  const TileGrid grid = choose_grid(image.width(), image.height(), tiling);
  if (flags.has("--json")) {
    const OrderedJson json{{"kind", "image"},          {"width", image.width()},
                           {"height", image.height()}, {"cols", grid.cols},
                           {"rows", grid.rows},        {"thumbnail", grid.thumbnail},
                           {"num_tiles", grid.tiles()}};
    return json_text(json, JsonSpacing::none) + '\n';
  }
  return fmt::format(
      "image  {}\nsize   {} x {} pixels\ngrid   {} x {} tiles of {} x {}{}\ntiles  {}\n",
      path.string(), image.width(), image.height(), grid.cols, grid.rows, tiling.tile_width,
      tiling.tile_height, grid.thumbnail ? ", and a thumbnail" : "", grid.tiles());
}

std::string as_json(const std::vector<DatasetReport>& reports) {
  OrderedJson sets = OrderedJson::array();
  for (const DatasetReport& set : reports) {
    OrderedJson faults = OrderedJson::array();
    for (const auto& [sample, reason] : set.faults) {
      faults.push_back({{"sample", sample}, {"reason", reason}});
    }
    sets.push_back({{"split", set.split},
                    {"path", set.folder.string()},
                    {"sample_type", name_of(set.type)},
                    {"weight", set.weight},
                    {"shards", set.shards},
                    {"samples", set.samples},
                    {"images", set.images},
                    {"unusable", set.unusable},
                    {"faults", faults}});
  }
  return json_text({{"kind", "energon"}, {"datasets", sets}}, JsonSpacing::none) + '\n';
}

std::string as_text(const std::vector<DatasetReport>& reports, int64_t unusable) {
  constexpr std::string_view kRow = "{:<5}  {:>6}  {:>6}  {:>11}  {:>11}  {:>8}  {}\n";
  std::string text =
      fmt::format(kRow, "split", "weight", "shards", "samples", "images", "unusable", "data set");
  for (const DatasetReport& set : reports) {
    text += fmt::format(kRow, set.split, fmt::format("{:.4f}", set.weight), set.shards,
                        format_count(set.samples), format_count(set.images), set.unusable,
                        fmt::format("{} ({})", set.folder.string(), name_of(set.type)));
    for (const auto& [sample, reason] : set.faults)
      text += fmt::format("  {}: {}\n", sample, reason);
  }
  return text +
         (unusable == 0
              ? "Every sample was read and every image decoded, and no fault found.\n"
              : fmt::format("A run would skip {} of these samples.\n", format_count(unusable)));
}

int inspect_data(const Flags& flags, const Path& path) {
  Findings(flags).finish(Log::diagnostics());
  const auto reports =
      verify_image_data(path, static_cast<int>(std::thread::hardware_concurrency()));
  int64_t unusable = 0;
  for (const DatasetReport& set : reports) unusable += set.unusable;
  print_result(flags.has("--json") ? as_json(reports) : as_text(reports, unusable));
  return unusable == 0 ? 0 : 1;
}

}  // namespace

std::optional<int> inspect_images(const Flags& flags, const Path& path) {
  if (is_energon_path(path)) return inspect_data(flags, path);
  if (!is_image_file(path)) return std::nullopt;
  print_result(describe_image(flags, path));
  return 0;
}

}  // namespace bevatron
