#pragma once

#include "ops/op.h"
#include "ops/step_guard.h"

namespace bevatron {

/// Adds to the fp64 [1] `total`; x is contiguous fp32.
struct SumSquares {
  Tensor x;
  Tensor total;

  auto operands() { return std::tie(x, total); }
  OpCost cost() const { return pass_over("sum of squares", x); }
  void reference() const;
  static Check check();
};

/// Likewise.
struct CountZeros {
  Tensor x;
  Tensor total;

  auto operands() { return std::tie(x, total); }
  OpCost cost() const { return pass_over("count of zeros", x); }
  void reference() const;
};

/// A few runs of a vector's elements, in order. Each starts at a multiple of 8, and ends at one or
/// where the vector does.
struct ElementRuns {
  static constexpr int kMost = 8;
  struct Run {
    int64_t first = 0;
    int64_t end = 0;
  };

  Run runs[kMost];  ///< Those past the count are empty.
  int count = 0;

  constexpr bool contains(int64_t index) const {
    bool found = false;
    for (const Run& run : runs) found |= run.first <= index && index < run.end;
    return found;
  }
  /// Returns false if there is no room for it.
  [[nodiscard]] bool add(Run run) {
    if (count > 0 && runs[count - 1].end == run.first) run.first = runs[--count].first;
    if (count == kMost) return false;
    runs[count++] = run;
    return true;
  }
};

/// One AdamW step over contiguous fp32 vectors.
struct AdamStep {
  Tensor master;
  Tensor grad;
  Tensor mean;
  Tensor variance;
  Tensor narrow;  ///< Optional 16-bit copy of the new weights.
  StepGuard guard;
  double lr = 0;
  double weight_decay = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  int64_t step = 1;  ///< From 1, for the bias correction.
  ElementRuns undecayed;

  auto operands() { return std::tie(master, grad, mean, variance, narrow, guard); }
  OpCost cost() const {
    return pass_over("adamw", grad, master, master, mean, mean, variance, variance, narrow);
  }
  void reference() const;
};

/// target = keep * target + grad_factor * grad + other_factor * other, over contiguous fp32
/// vectors, which may be the same. Update rules without a kernel of their own are made of these.
struct LinearUpdate {
  Tensor target;
  double keep = 1;
  Tensor grad;   ///< Optional. The guard scales and clips it.
  Tensor other;  ///< Optional.
  double other_factor = 0;
  Tensor narrow;  ///< Optional 16-bit copy of the new target.
  StepGuard guard;
  double grad_factor = 1;
  bool sign_of_other = false;  ///< -1, 0 or 1 stands in for each of its values.

  auto operands() { return std::tie(target, grad, other, narrow, guard); }
  OpCost cost() const { return pass_over("linear update", target, target, grad, other, narrow); }
  void reference() const;
};

}  // namespace bevatron
