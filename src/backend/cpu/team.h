#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/burst.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"
#include "base/numbers.h"
#include "tensor/tensor.h"

namespace bevatron::cpu {

/// One thread's means for one task: the kernels, and scratch memory that stays warm in its cache.
/// It also lets fp32 kernels work on narrow tensors, by way of that scratch.
class Worker {
 public:
  explicit Worker(const Kernels& target) : kernels(target) {}

  const Kernels& kernels;

  /// Uninitialised floats, aligned and padded to a cache line, that last until the task ends.
  float* scratch(int64_t count);
  /// Calls `step`, and then frees the scratch that it took, so that the next finds it in the cache.
  void reusing_scratch(const auto& step) {
    const size_t slabs = slabs_.size();
    const int64_t used = used_;
    step();
    used_ = slabs_.size() == slabs ? used : 0;
  }
  /// Scratch for read() and output() below; none is needed for an fp32 or an absent tensor.
  float* scratch_for(const Tensor& tensor, int64_t count) {
    return tensor && tensor.dtype() != DType::f32 ? scratch(count) : nullptr;
  }

  /// A rectangle of `tensor` as floats: in place if it is fp32, else widened into `buffer`.
  Block read(const Tensor& tensor, int64_t row, int64_t col, Shape shape, float* buffer) const;
  /// One whole row, or null for an absent tensor.
  const float* read_row(const Tensor& tensor, int64_t row, float* buffer) const {
    return tensor ? read(tensor, row, 0, {1, tensor.cols()}, buffer).data : nullptr;
  }
  /// All of a contiguous vector, or null for an absent one.
  const float* read_vector(const Tensor& tensor);

  /// Where to compute a row of `tensor`; pass it to write() afterwards.
  static float* output(const Tensor& tensor, int64_t row, float* buffer) {
    return tensor.dtype() == DType::f32 ? reinterpret_cast<float*>(tensor.address(row)) : buffer;
  }
  /// Stores a block at (row, col), unless it is there already.
  void write(Block values, const Tensor& tensor, int64_t row, int64_t col, Shape shape) const;
  void write(const float* values, const Tensor& tensor, int64_t row, int64_t col,
             Shape shape) const {
    write({values, shape.cols}, tensor, row, col, shape);
  }
  void write(const float* values, const Tensor& tensor, int64_t row, int64_t col,
             int64_t count) const {
    write(values, tensor, row, col, Shape{1, count});
  }
  void write_row(const float* values, const Tensor& tensor, int64_t row) const {
    write(values, tensor, row, 0, tensor.cols());
  }

  /// out = values * factor + addend; the addend is optional.
  void scale(const float* values, float factor, const float* addend, float* out,
             int64_t count) const {
    kernels.row.dropout_add(values, nullptr, addend, {.keep_scale = factor}, out, count);
  }
  /// out += values
  void add(const float* values, float* out, int64_t count) const {
    kernels.row.dropout_add(values, nullptr, out, {}, out, count);
  }

 private:
  friend class Team;

  struct Slab {
    std::shared_ptr<std::byte> storage;
    int64_t size = 0;
  };

  void begin_task();

  std::vector<Slab> slabs_;
  int64_t used_ = 0;  ///< Of the last slab.
  bool poisons_ = false;
  // The tasks that this worker starts with. They share a cache line with no other worker's.
  alignas(64) std::atomic<int64_t> next_task_{0};
  int64_t end_task_ = 0;
};

/// The threads of a CPU backend.
class Team {
 public:
  Team(const Kernels& kernels, int threads);

  int size() const { return static_cast<int>(workers_.size()); }
  const Kernels& kernels() const { return kernels_; }

  void log_bursts(std::vector<Burst>* log) { log_ = log; }

  /// Calls body(worker, task) for each task. A thread starts on its own run of neighbouring tasks,
  /// so that rows stay in one cache from op to op, and then helps the others. `body` must not
  /// throw.
  template <class Body>
  void for_tasks(int64_t count, const Body& body) {
    run(count, &body, [](const void* context, Worker& worker, int64_t task) {
      (*static_cast<const Body*>(context))(worker, task);
    });
  }

  /// The same for tasks of different costs, which start in order of them, the greatest first.
  template <class Body>
  void for_uneven_tasks(std::span<const int64_t> costs, const Body& body) {
    if (std::ranges::count(costs, costs.empty() ? 0 : costs[0]) == std::ssize(costs))
      return for_tasks(std::ssize(costs), body);
    const std::vector<int64_t> order = by_falling_cost(costs);
    std::atomic<int64_t> next = 0;
    for_tasks(std::ssize(costs), [&](Worker& worker, int64_t) { body(worker, order[next++]); });
  }

  /// Into how many parts to cut a task that has this share of an op's cost, so that the threads
  /// finish together.
  int64_t parts_for(int64_t cost, int64_t total) const {
    const int64_t wanted = size() == 1 ? 1 : 2 * size();
    return cost * wanted <= total ? 1 : ceil_div(3 * cost * wanted, 2 * total);
  }

  /// Uninitialised floats for all threads of one op, which last until the next call.
  float* shared_scratch(int64_t count);
  /// From now on all scratch starts as NaN, so that a test sees any use of what was never written.
  void poison_scratch();

  /// Calls body(worker, first, end) for ranges of `step` of the `count` items.
  template <class Body>
  void for_ranges(int64_t count, int64_t step, const Body& body) {
    for_tasks(ceil_div(count, step), [&](Worker& worker, int64_t task) {
      body(worker, task * step, std::min(count, (task + 1) * step));
    });
  }

  /// The same for rows, in ranges that are worth a task.
  template <class Body>
  void for_rows(Shape shape, const Body& body) {
    for_ranges(shape.rows, ceil_div(kTaskElements, std::max<int64_t>(shape.cols, 1)), body);
  }

  static constexpr int64_t kTaskElements = 16384;

 private:
  using Call = void (*)(const void* context, Worker& worker, int64_t task);

  void run(int64_t count, const void* context, Call call);
  /// `times` is null, or has room for each task.
  void share_out(int64_t count, const void* context, Call call, TimedWork* times);
  static std::vector<int64_t> by_falling_cost(std::span<const int64_t> costs);

  Kernels kernels_;
  Worker::Slab shared_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::vector<Burst>* log_ = nullptr;
  ThreadPool pool_;
};

}  // namespace bevatron::cpu
