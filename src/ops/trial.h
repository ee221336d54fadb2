#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "ops/ops.h"

namespace bevatron {

/// One run of a check on one backend. Every backend gets the same operands, each inside a frame of
/// spare elements, and all frames are compared afterwards: so a check states no expectations, and a
/// stray write or a changed input counts as a difference.
class Trial {
 public:
  /// With `aligned`, operands and the rows of matrices start on 16 bytes; otherwise few do.
  Trial(OpRunner& under_test, DType element_type, bool aligned = false)
      : runner(under_test), dtype(element_type), aligned_(aligned) {}

  OpRunner& runner;
  const DType dtype;  ///< Of the activations.

  void run(const auto& op) { runner.run(op); }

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
  bool has_attention_weights = false;  ///< Which some backends round to bf16.
};

inline constexpr Shape kRowShapes[] = {{1, 1}, {3, 7}, {5, 64}, {130, 333}, {0, 5}};

/// One unit in the last place, relative to the value: a tie may round either way.
double last_place(DType dtype);

/// Every op's check(), at sizes that leave remainders in every kind of tiling.
std::vector<Check> all_checks();

}  // namespace bevatron
