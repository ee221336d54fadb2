#include "models/vision/row_map.h"

namespace bevatron {

Tensor look_up_rows(Backend& backend, const Tensor& table, const Tensor& ids) {
  Tensor rows = backend.empty(table.dtype(), {ids.rows(), table.cols()});
  backend.run(GatherRows{{table, ids}, rows});
  return rows;
}

RowMap RowMap::inverse() const {
  RowMap back{std::vector(source_rows, kNoRow), std::ssize(sources)};
  for (size_t row = 0; row < sources.size(); ++row) {
    if (sources[row] != kNoRow) back.sources[sources[row]] = static_cast<int32_t>(row);
  }
  return back;
}

RowMap feature_rows(const VisionConfig& config, int64_t tiles) {
  const TowerConfig& tower = config.tower;
  const int64_t cols = tower.patch_cols();
  const int64_t side = config.pixel_shuffle ? 2 : 1;
  RowMap map{.source_rows = tiles * tower.tokens()};
  const auto take = [&](int64_t row) { map.sources.push_back(static_cast<int32_t>(row)); };
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const int64_t first_patch = (tile + 1) * tower.tokens() - tower.patches();
    if (config.embeddings_per_tile() > tower.patches()) take(first_patch - 1);  // The class token.
    for (int64_t y = 0; y < tower.patch_rows(); y += side) {
      for (int64_t x = 0; x < cols; x += side) {
        for (int64_t i = 0; i < side * side; ++i) {
          take(first_patch + (y + i / side) * cols + x + i % side);
        }
      }
    }
  }
  return map;
}

}  // namespace bevatron
