#include "backend/cpu/onednn/tiled_product.h"

#include <cstring>

namespace bevatron::cpu::onednn {
namespace {

// A slice of a tile's rows and one of a part's columns share a second-level cache of 2 MiB.
constexpr int64_t kMaxSliceDepth = 1024;
constexpr int64_t kMaxLeftElements = 256 * kMaxSliceDepth;
constexpr int64_t kMaxRightElements = 512 * kMaxSliceDepth;
constexpr Shape kMaxPart{1024, 1024};
constexpr int64_t kMaxTileRows = 512;
// Tiles get lower until there are enough for 64 cores, or a call's own cost would show.
constexpr int64_t kEnoughTiles = 96;
constexpr int64_t kMinLeftElements = 64 * kMaxSliceDepth;
// Packing a row or a column costs about as much as multiplying it with so many others.
constexpr int64_t kPackingCost = 96;

int64_t choose_tile_rows(Shape out, int64_t slice_depth, int64_t groups) {
  const int64_t across = groups * ceil_div(out.cols, kTileCols);
  int64_t rows = kMaxTileRows;
  while (rows * slice_depth > kMaxLeftElements ||
         (across * ceil_div(out.rows, rows) < kEnoughTiles &&
          rows / 2 * slice_depth >= kMinLeftElements)) {
    rows /= 2;
  }
  return rows;
}

/// Where a tile's values lie.
struct TileValues {
  std::byte* data;
  DType dtype;
  int64_t stride;

  static TileValues in(const Tensor& tensor, int64_t row, int64_t col) {
    return {tensor.address(row, col), tensor.dtype(), tensor.row_stride()};
  }
};

/// If their types differ, one is fp32.
void copy_tile(const Kernels& kernels, TileValues from, TileValues to, Shape shape) {
  if (from.data == to.data) return;
  const int64_t from_size = size_of(from.dtype);
  const int64_t to_size = size_of(to.dtype);
  for (int64_t row = 0; row < shape.rows; ++row) {
    const std::byte* source = from.data + row * from.stride * from_size;
    std::byte* target = to.data + row * to.stride * to_size;
    if (from.dtype == to.dtype) {
      std::memcpy(target, source, shape.cols * to_size);
    } else if (to.dtype == DType::f32) {
      kernels.convert.widen(from.dtype, source, from.stride, {1, shape.cols},
                            {reinterpret_cast<float*>(target), to.stride});
    } else {
      kernels.convert.narrow({reinterpret_cast<const float*>(source), from.stride}, {1, shape.cols},
                             to.dtype, target, to.stride);
    }
  }
}

}  // namespace

/// The work on one part. For each slice it packs the part's columns of b, and takes the rows of a
/// past them, a tile's worth at a time.
class TiledProduct::Task {
 public:
  Task(Worker& worker, const TiledProduct& product, const Part& part)
      : worker_(worker),
        product_(product),
        op_(product.op_),
        part_(part),
        width_(round_up(part.cols.count, kTileCols)),
        sums_(worker.scratch(product.slices_.count > 1
                                 ? round_up(part.rows.count, product.tile_rows_) * width_
                                 : product.tile_rows_ * kTileCols)),
        library_scratch_(worker.scratch(ceil_div(product.scratch_bytes_, int64_t{sizeof(float)}))),
        multipliers_(product.forms_.size()) {
    if (!op_.bias) return;
    bias_ = worker.scratch(width_);
    worker.kernels.convert.widen(op_.bias.dtype(), op_.bias.address(part.cols.first), width_,
                                 {1, part.cols.count}, {bias_, width_});
    std::fill(bias_ + part.cols.count, bias_ + width_, 0.0F);
  }

  void run() {
    const int64_t tile_rows = product_.tile_rows_;
    const int64_t most_words = product_.a_.words(product_.slices_.largest());
    float* band = worker_.scratch(tile_rows * most_words);
    float* panels = worker_.scratch(most_words * width_);
    for (int64_t slice = 0; slice < product_.slices_.count; ++slice) {
      const Extent depth = product_.slice(slice);
      const int64_t words = product_.b_.words(depth.count);
      product_.b_.as_right(worker_, part_.cols, depth, panels);
      for (int64_t row = part_.rows.first; row < part_.rows.end(); row += tile_rows) {
        const Extent rows{row, std::min(tile_rows, part_.rows.end() - row)};
        const void* a = product_.a_.as_left(worker_, rows, depth, band);
        for (int64_t at = 0; at < width_; at += kTileCols) {
          multiply_tile(a, panels + at * words, rows, at, slice);
        }
      }
    }
  }

 private:
  /// `at` counts columns from the part's first.
  void multiply_tile(const void* a, const void* b, Extent rows, int64_t at, int64_t slice) {
    const int64_t col = part_.cols.first + at;
    const Shape shape{rows.count, std::min(kTileCols, part_.cols.count - at)};
    const bool in_place =
        product_.in_place_ && shape.rows % kTileUnit == 0 && shape.cols == kTileCols;
    const TileValues out = TileValues::in(op_.out, rows.first, col);
    const TileValues sums = in_place ? out : sums_in_scratch(rows.first - part_.rows.first, at);
    if (slice == 0 && op_.addend) {
      copy_tile(worker_.kernels, TileValues::in(op_.addend, rows.first, col), sums, shape);
    }
    const TileForm form = product_.form_of(shape.rows, slice, in_place);
    const size_t index = product_.index_of(form);
    std::unique_ptr<Multiplier>& multiplier = multipliers_[index];
    if (!multiplier) multiplier = product_.primitives_[index]->multiplier(library_scratch_);
    multiplier->multiply(a, b, form.has_bias ? bias_ + at : nullptr, sums.data);
    if (slice == product_.slices_.count - 1) copy_tile(worker_.kernels, sums, out, shape);
  }

  /// With one slice, all tiles take turns in one place.
  TileValues sums_in_scratch(int64_t row, int64_t col) const {
    const int64_t offset =
        product_.slices_.count > 1 ? row * width_ + col * product_.tile_rows_ : 0;
    return {reinterpret_cast<std::byte*>(sums_ + offset), product_.sums_type_, kTileCols};
  }

  Worker& worker_;
  const TiledProduct& product_;
  const Matmul& op_;
  Part part_;
  int64_t width_;
  float* sums_;
  float* library_scratch_;
  float* bias_ = nullptr;
  std::vector<std::unique_ptr<Multiplier>> multipliers_;
};

TiledProduct::TiledProduct(const GroupedMatmul& group, int64_t groups, PrimitiveCache& cache)
    : op_(group.all),
      a_(op_.a, group.a_ids, op_.transpose_a),
      b_(op_.b, group.b_ids, !op_.transpose_b),
      slices_(Division::into_at_most(a_.depth(), kTileUnit, kMaxSliceDepth)),
      tile_rows_(choose_tile_rows(op_.out.shape(), slices_.largest(), groups)),
      sums_type_(slices_.count == 1 && op_.out.dtype() == op_.a.dtype() ? op_.a.dtype()
                                                                        : DType::f32) {
  const Shape out = op_.out.shape();
  const int64_t first_rows = std::min(tile_rows_, out.rows);
  const int64_t last_rows = (out.rows - 1) % tile_rows_ + 1;
  const auto prepare_in_place = [&](int64_t rows) {
    return rows % kTileUnit != 0 || prepare(rows, true, cache);
  };
  in_place_ = sums_type_ == op_.out.dtype() && out.cols >= kTileCols &&
              prepare_in_place(first_rows) && prepare_in_place(last_rows);
  const auto prepare_in_scratch = [&](int64_t rows) {
    return (in_place_ && rows % kTileUnit == 0 && out.cols % kTileCols == 0) ||
           prepare(rows, false, cache);
  };
  is_supported_ = prepare_in_scratch(first_rows) && prepare_in_scratch(last_rows);
}

TileForm TiledProduct::form_of(int64_t rows, int64_t slice, bool in_place) const {
  return {.rows = round_up(rows, kTileUnit),
          .depth = round_up(slices_.size(slice), kTileUnit),
          .out_stride = in_place ? op_.out.row_stride() : kTileCols,
          .bf16_operands = op_.a.dtype() == DType::bf16,
          .bf16_out = sums_type_ == DType::bf16,
          .has_bias = slice == 0 && op_.bias,
          .accumulates = slice > 0 || op_.addend};
}

size_t TiledProduct::index_of(const TileForm& form) const {
  return std::ranges::find(forms_, form) - forms_.begin();
}

bool TiledProduct::prepare(int64_t rows, bool in_place, PrimitiveCache& cache) {
  for (int64_t slice = 0; slice < slices_.count; ++slice) {
    const TileForm form = form_of(rows, slice, in_place);
    if (index_of(form) < forms_.size()) continue;
    std::shared_ptr<const Primitive> primitive = cache.get(form);
    if (!primitive) return false;
    scratch_bytes_ = std::max(scratch_bytes_, primitive->scratch_bytes());
    forms_.push_back(form);
    primitives_.push_back(std::move(primitive));
  }
  return true;
}

double TiledProduct::multiplications() const {
  return static_cast<double>(op_.out.count()) * static_cast<double>(a_.depth());
}

std::vector<TiledProduct::Part> TiledProduct::parts(int64_t threads) const {
  const Division coarsest_rows = Division::into_at_most(op_.out.rows(), tile_rows_, kMaxPart.rows);
  const Division coarsest_cols = Division::into_at_most(
      op_.out.cols(), kTileCols, std::min(kMaxPart.cols, kMaxRightElements / slices_.largest()));
  const auto cost = [&](const Division& rows, const Division& cols) {
    return ceil_div(rows.count * cols.count, threads) *
           (std::min(rows.largest(), rows.total) + kPackingCost) * (cols.largest() + kPackingCost);
  };
  // For each way to cut the rows, the columns fill the threads' last round of tasks.
  Division best_rows = coarsest_rows;
  Division best_cols = coarsest_cols;
  for (Division rows = coarsest_rows;
       rows.count <= std::min(rows.units(), coarsest_rows.count + threads - 1); ++rows.count) {
    Division cols = coarsest_cols;
    cols.count = std::min(cols.units(), round_up(rows.count * cols.count, threads) / rows.count);
    if (cost(rows, cols) >= cost(best_rows, best_cols)) continue;
    best_rows = rows;
    best_cols = cols;
  }
  std::vector<Part> parts;
  for (int64_t i = 0; i < best_rows.count; ++i) {
    for (int64_t j = 0; j < best_cols.count; ++j) {
      parts.push_back(
          {{best_rows.start(i), best_rows.size(i)}, {best_cols.start(j), best_cols.size(j)}});
    }
  }
  return parts;
}

void TiledProduct::multiply(Worker& worker, const Part& part) const {
  Task(worker, *this, part).run();
}

}  // namespace bevatron::cpu::onednn
