#pragma once

#include <initializer_list>
#include <utility>
#include <vector>

#include "backend/cpu/team.h"
#include "ops/ops.h"

// How an op's rows are dealt out as tasks, and reach the typed kernels.

namespace bevatron::cpu {

/// Few enough that a thousand rows keep 64 threads busy.
int64_t rows_per_task(Shape shape);
/// The same for a task that has partial sums of its own. It fixes the order of summation, and so
/// depends only on the shape.
int64_t rows_per_partial(Shape shape);

/// The type whose kernels an op takes: that of all its operands, or else fp32.
class RowType {
 public:
  /// The first operand is present.
  RowType(const Kernels& target, std::initializer_list<const Tensor*> operands);

  DType dtype;
  const TypedKernels* kernels;
  bool converts;  ///< Whether some operand has another type.
};

/// The same rows of each operand. Those of another type than the kernels' pass through scratch.
class RowBlock {
 public:
  RowBlock(Worker& owner, const RowType& type, int64_t first_row, int64_t end_row)
      : worker(owner),
        kernels(*type.kernels),
        first(first_row),
        rows(end_row - first_row),
        dtype(type.dtype) {}

  TypedRows read(const Tensor& tensor);
  /// All of a contiguous vector, for every row.
  TypedRows read_vector(const Tensor& tensor);
  TypedRows write(const Tensor& tensor) { return written(tensor, place(tensor)); }
  TypedRows modify(const Tensor& tensor) { return written(tensor, read(tensor)); }
  /// These rows of a contiguous vector that has an element for each; null if it is absent.
  template <class T>
  T* per_row(const Tensor& tensor) const {
    return tensor ? tensor.values<T>().data() + first : nullptr;
  }
  /// Stores what was written into scratch.
  void finish();

  Worker& worker;
  const TypedKernels& kernels;
  const int64_t first;
  const int64_t rows;
  const DType dtype;  ///< The kernels'.

 private:
  TypedRows place(const Tensor& tensor);
  TypedRows written(const Tensor& tensor, TypedRows values);

  std::vector<std::pair<const Tensor*, TypedRows>> unstored_;
};

/// Calls body(block) for the rows from `first` to `end`, in order.
template <class Body>
void for_blocks(Worker& worker, const RowType& type, int64_t first, int64_t end, int64_t cols,
                const Body& body) {
  const int64_t step =
      type.converts ? ceil_div(Team::kTaskElements / 4, std::max<int64_t>(cols, 1)) : end - first;
  for (int64_t row = first; row < end; row += step) {
    worker.reusing_scratch([&] {
      RowBlock block(worker, type, row, std::min(row + step, end));
      body(block);
      block.finish();
    });
  }
}

/// The same for all rows, in tasks.
template <class Body>
void for_blocks(Team& team, const RowType& type, Shape shape, const Body& body) {
  team.for_ranges(shape.rows, rows_per_task(shape),
                  [&](Worker& worker, int64_t first, int64_t end) {
                    for_blocks(worker, type, first, end, shape.cols, body);
                  });
}

/// Sums over the rows of an op, all equally wide: each task has its own, and those are then added
/// up in order.
class PartialSums {
 public:
  PartialSums(OpRunner& memory, Shape shape, std::initializer_list<GradientSink> sinks);

  /// Calls for_blocks() with `body`, and then completes the sinks.
  template <class Body>
  void run(Team& team, const RowType& type, const Body& body) {
    if (!partials_) return for_blocks(team, type, shape_, body);
    team.for_ranges(shape_.rows, step_, [&](Worker& worker, int64_t first, int64_t end) {
      std::fill_n(partials_.data<float>(first / step_), partials_.cols(), 0.0F);
      for_blocks(worker, type, first, end, shape_.cols, body);
    });
    finish(team, type);
  }
  /// What a block adds to for that sink; null if it is not wanted.
  float* of(const RowBlock& block, size_t sink) const { return of(block.first / step_, sink); }

  // For a caller that makes its own tasks:
  int64_t step() const { return step_; }
  float* of(int64_t part, size_t sink) const;
  void finish(Team& team, const RowType& type) const;

 private:
  Shape shape_;
  int64_t step_;
  std::vector<GradientSink> wanted_;
  std::vector<int64_t> places_;  ///< Of each sink among those, or -1.
  int64_t padded_width_ = 0;
  Tensor partials_;  ///< fp32, with a row for each part.
};

}  // namespace bevatron::cpu
