#include "backend/cpu/onednn/operand.h"

#include <cstring>

#include "backend/cpu/onednn/plugin.h"

namespace bevatron::cpu::onednn {
namespace {

constexpr int64_t kWordBytes = sizeof(float);
// The side of the squares that are transposed: whole vectors on every target.
constexpr int64_t kSquare = 16;

}  // namespace

Operand::Operand(const Tensor& table, const Tensor& ids, bool depth_runs_down)
    : table_(table),
      ids_(ids ? ids.data<int32_t>() : nullptr),
      rows_(ids ? ids.rows() : table.rows()),
      depth_runs_down_(depth_runs_down),
      per_word_(table.dtype() == DType::bf16 ? 2 : 1) {}

int64_t Operand::words(int64_t depth) const { return round_up(depth, kTileUnit) / per_word_; }

void Operand::copy_along(Extent rows, Extent depth, Shape shape, float* to) const {
  const int64_t pitch = shape.cols * kWordBytes;
  const int64_t bytes = depth.count * kWordBytes / per_word_;
  auto* target = reinterpret_cast<std::byte*>(to);
  for (int64_t row = rows.first; row < rows.end(); ++row, target += pitch) {
    std::memcpy(target, address(row, depth.first), bytes);
    if (bytes < pitch) std::memset(target + bytes, 0, pitch - bytes);
  }
  std::memset(target, 0, (shape.rows - rows.count) * pitch);
}

void Operand::copy_down(Worker& worker, Extent cols, Extent depth, int64_t word, int64_t width,
                        float* to) const {
  const int64_t row = depth.first + word * per_word_;
  const int64_t rows = std::min(per_word_, depth.end() - row);
  std::fill(to + (rows > 0 ? cols.count : 0), to + width, 0.0F);
  if (rows <= 0) return;
  const std::byte* first = address(row, cols.first);
  if (per_word_ == 1) {
    std::memcpy(to, first, cols.count * kWordBytes);
    return;
  }
  const int64_t stride = (address(row + rows - 1, cols.first) - first) / size_of(DType::bf16);
  worker.kernels.convert.pair_rows(first, stride, {rows, cols.count}, {to, width});
}

const void* Operand::as_left(Worker& worker, Extent rows, Extent depth, float* buffer) const {
  const Shape shape{round_up(rows.count, kTileUnit), words(depth.count)};
  if (!depth_runs_down_) {
    if (ids_ == nullptr && rows.count == shape.rows && depth.count == table_.row_stride() &&
        depth.count % kTileUnit == 0) {
      return address(rows.first, depth.first);
    }
    copy_along(rows, depth, shape, buffer);
    return buffer;
  }
  worker.reusing_scratch([&] {
    const Tile strip{worker.scratch(kSquare * shape.rows), shape.rows};
    for (int64_t word = 0; word < shape.cols; word += kSquare) {
      for (int64_t i = 0; i < kSquare; ++i) {
        copy_down(worker, rows, depth, word + i, shape.rows, strip.row(i));
      }
      worker.kernels.delta.transpose(strip, {kSquare, shape.rows}, {buffer + word, shape.cols});
    }
  });
  return buffer;
}

void Operand::as_right(Worker& worker, Extent cols, Extent depth, float* panels) const {
  const int64_t height = words(depth.count);
  const int64_t width = round_up(cols.count, kTileCols);
  worker.reusing_scratch([&] {
    float* strip = worker.scratch(depth_runs_down_ ? width : kSquare * height);
    if (depth_runs_down_) {
      for (int64_t word = 0; word < height; ++word) {
        copy_down(worker, cols, depth, word, width, strip);
        for (int64_t col = 0; col < width; col += kTileCols) {
          std::memcpy(panels + col * height + word * kTileCols, strip + col,
                      kTileCols * kWordBytes);
        }
      }
      return;
    }
    for (int64_t col = 0; col < width; col += kSquare) {
      copy_along({cols.first + col, std::clamp<int64_t>(cols.count - col, 0, kSquare)}, depth,
                 {kSquare, height}, strip);
      const int64_t within = col % kTileCols;
      worker.kernels.delta.transpose({strip, height}, {kSquare, height},
                                     {panels + (col - within) * height + within, kTileCols});
    }
  });
}

}  // namespace bevatron::cpu::onednn
