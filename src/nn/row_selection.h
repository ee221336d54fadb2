#pragma once

#include <span>

#include "nn/context.h"

namespace bevatron {

/// Some rows of a matrix, each at most once, in any order and with rows of zeros in between.
class RowSelection {
 public:
  static constexpr int32_t kZeros = -1;

  /// Row i of the selection is row rows[i] of `source_rows`, or kZeros.
  RowSelection(Backend& backend, std::span<const int32_t> rows, int64_t source_rows);

  /// Its output is replayed rather than saved.
  Var pick(const Pass& pass, const Var& source) const { return move(pass, source, rows_, places_); }
  /// Puts the rows back in their places, with zeros in the others.
  Var spread(const Pass& pass, const Var& picked) const {
    return move(pass, picked, places_, rows_);
  }

 private:
  Var move(const Pass& pass, const Var& x, const Tensor& ids, const Tensor& inverse) const;

  Backend& backend_;
  Tensor rows_;
  Tensor places_;  ///< The inverse of rows_, which makes the gradient a gather too.
};

}  // namespace bevatron
