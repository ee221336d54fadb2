#pragma once

#include <vector>

#include "backend/cpu/onednn/operand.h"
#include "backend/cpu/onednn/primitives.h"
#include "backend/cpu/packing.h"
#include "ops/matmul.h"

namespace bevatron::cpu::onednn {

/// A product, cut into tiles and those into slices of the depth, with a primitive for each. The
/// cuts follow from the shapes alone, and so do the bits; the threads only decide how many tiles
/// share a packed operand. Padding keeps the forms few, whatever the numbers of tokens.
class TiledProduct {
 public:
  /// Whole tiles of the output, for one task.
  struct Part {
    Extent rows;
    Extent cols;
  };

  /// `group` must outlive it, and is one of `groups` products that run together.
  TiledProduct(const GroupedMatmul& group, int64_t groups, PrimitiveCache& cache);

  /// Whether the library has fast code for all of it. If not, nothing below may be called.
  bool is_supported() const { return is_supported_; }
  double multiplications() const;
  /// Parts that keep so many threads evenly busy.
  std::vector<Part> parts(int64_t threads) const;
  void multiply(Worker& worker, const Part& part) const;

 private:
  class Task;

  Extent slice(int64_t index) const { return {slices_.start(index), slices_.size(index)}; }
  TileForm form_of(int64_t rows, int64_t slice, bool in_place) const;
  size_t index_of(const TileForm& form) const;
  /// Gets the primitives for tiles of so many rows; false if one is missing.
  bool prepare(int64_t rows, bool in_place, PrimitiveCache& cache);

  const Matmul& op_;
  Operand a_;
  Operand b_;
  Division slices_;
  int64_t tile_rows_;
  /// A narrow output is rounded once, so it takes the sums itself only if there is one slice.
  DType sums_type_;
  /// Whether unpadded tiles are summed in the output. oneDNN 2 wants them contiguous, in scratch.
  bool in_place_ = false;
  bool is_supported_ = false;
  std::vector<TileForm> forms_;
  std::vector<std::shared_ptr<const Primitive>> primitives_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace bevatron::cpu::onednn
