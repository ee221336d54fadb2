#pragma once

#include "backend/cpu/team.h"

namespace bevatron::cpu::onednn {

/// `count` rows or columns from `first` on.
struct Extent {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
};

/// A factor of a product, in bf16 or fp32. It brings its parts into the layouts of TileForm, padded
/// with zeros. Those are counted in words, each of which is a float or a pair of bf16.
class Operand {
 public:
  /// With `ids`, row i is row ids[i] of the table. The tensors must outlive it.
  Operand(const Tensor& table, const Tensor& ids, bool depth_runs_down);

  int64_t depth() const { return depth_runs_down_ ? rows_ : table_.cols(); }
  int64_t words(int64_t depth) const;

  /// [rows, words]: in place where it can be, else in `buffer`.
  const void* as_left(Worker& worker, Extent rows, Extent depth, float* buffer) const;
  /// A [words, kTileCols] for each kTileCols of the columns, one after the other.
  void as_right(Worker& worker, Extent cols, Extent depth, float* panels) const;

 private:
  const std::byte* address(int64_t row, int64_t col) const {
    return table_.address(ids_ != nullptr ? ids_[row] : row, col);
  }
  /// Fills `shape` words with rows whose depth runs along them.
  void copy_along(Extent rows, Extent depth, Shape shape, float* to) const;
  /// Fills `width` words with word `word` of each of the columns, whose depth runs down.
  void copy_down(Worker& worker, Extent cols, Extent depth, int64_t word, int64_t width,
                 float* to) const;

  const Tensor& table_;
  const int32_t* ids_;
  int64_t rows_;
  bool depth_runs_down_;
  int64_t per_word_;
};

}  // namespace bevatron::cpu::onednn
