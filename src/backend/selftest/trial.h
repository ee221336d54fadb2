#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "backend/backend.h"

namespace bevatron::selftest {

/// One run of a check on one backend. Every backend gets the same operands, each inside a frame of
/// spare elements, and all frames are compared afterwards: so a check states no expectations, and a
/// stray write or a changed input counts as a difference.
class Trial {
 public:
  /// With `aligned`, operands and the rows of matrices start on 16 bytes; otherwise few do.
  Trial(Backend& backend_under_test, DType element_type, bool aligned = false)
      : backend(backend_under_test), dtype(element_type), aligned_(aligned) {}

  Backend& backend;
  const DType dtype;  ///< Of the activations.

  /// Values uniform in (-range, range), with spare columns between the rows.
  Tensor matrix(Shape shape, double range = 1) { return matrix(dtype, shape, range); }
  Tensor matrix(DType type, Shape shape, double range = 1);
  Tensor vector(int64_t count) { return dense(dtype, {count}, -1, 1); }
  /// Contiguous values uniform in (low, high); integers are rounded toward zero.
  Tensor dense(DType type, Shape shape, double low, double high);
  Tensor list(DType type, const std::vector<double>& values);
  Dropout dropout(double rate, int64_t tokens);

  const std::vector<Tensor>& frames() const { return frames_; }

 private:
  Tensor frame(DType type, Shape shape, const std::function<double(int64_t index)>& value);
  Tensor random_frame(DType type, Shape shape, double low, double high);

  bool aligned_;
  std::vector<Tensor> frames_;
};

struct Check {
  std::string_view op;
  void (*run)(Trial& trial);
  bool aligned = false;
  /// For hardware that rounds on the way: the further error, as a share of the largest value.
  double (*inner_rounding)(DType dtype) = nullptr;
};

/// A check for each op of Backend, at sizes that leave remainders in every kind of tiling.
std::vector<Check> all_checks();

}  // namespace bevatron::selftest
