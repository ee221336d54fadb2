#include "backend/cpu/team.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "backend/host_backend.h"

namespace bevatron::cpu {
namespace {

constexpr int64_t kFirstSlabFloats = int64_t{1} << 20;

// Subnormal numbers slow x86 down a hundredfold, and attention weights and Adam's variance reach
// them. Arm handles them at full speed.
class FlushSubnormals {
#if defined(__x86_64__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | kFlushResults | kFlushInputs); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushResults = 0x8000;
  static constexpr unsigned kFlushInputs = 0x40;
  unsigned saved_ = _mm_getcsr();
#endif
};

/// These bits are NaN as a float, and as two 16-bit values. All ones would round to a bf16 zero.
void poison(float* floats, int64_t count) {
  std::fill_n(floats, count, std::bit_cast<float>(0x7FC07FC0));
}

}  // namespace

float* Worker::scratch(int64_t count) {
  count = round_up(count, kLineFloats);
  if (slabs_.empty() || used_ + count > slabs_.back().size) {
    // Doubling makes the last slab hold a whole task after a few tries.
    Slab slab{.size = 2 * std::max(count, slabs_.empty() ? kFirstSlabFloats : slabs_.back().size)};
    // Packed panels fill most of the second-level cache, which scattered pages would use unevenly.
    slab.storage = map_host_memory(slab.size * int64_t{sizeof(float)});
    slabs_.push_back(std::move(slab));
    used_ = 0;
  }
  used_ += count;
  float* floats = reinterpret_cast<float*>(slabs_.back().storage.get()) + used_ - count;
  if (poisons_) poison(floats, count);
  return floats;
}

void Worker::begin_task() {
  if (slabs_.size() > 1) slabs_.erase(slabs_.begin(), slabs_.end() - 1);
  used_ = 0;
}

Block Worker::read(const Tensor& tensor, int64_t row, int64_t col, Shape shape,
                   float* buffer) const {
  if (tensor.dtype() == DType::f32) {
    return {reinterpret_cast<const float*>(tensor.address(row, col)), tensor.row_stride()};
  }
  kernels.convert.widen(tensor.dtype(), tensor.address(row, col), tensor.row_stride(), shape,
                        {buffer, shape.cols});
  return {buffer, shape.cols};
}

const float* Worker::read_vector(const Tensor& tensor) {
  if (!tensor) return nullptr;
  return read(tensor, 0, 0, {1, tensor.count()}, scratch_for(tensor, tensor.count())).data;
}

void Worker::write(Block values, const Tensor& tensor, int64_t row, int64_t col,
                   Shape shape) const {
  void* target = tensor.address(row, col);
  if (target == values.data) return;
  kernels.convert.narrow(values, shape, tensor.dtype(), target, tensor.row_stride());
}

Team::Team(const Kernels& kernels, int threads) : kernels_(kernels), pool_(threads - 1) {
  require(threads >= 1, "a team needs a thread");
  while (size() < threads) workers_.push_back(std::make_unique<Worker>(kernels_));
}

float* Team::shared_scratch(int64_t count) {
  if (count > shared_.size) {
    shared_ = {};
    shared_ = {map_host_memory(count * int64_t{sizeof(float)}), count};
  }
  auto* floats = reinterpret_cast<float*>(shared_.storage.get());
  if (workers_.front()->poisons_ && count > 0) poison(floats, count);
  return floats;
}

void Team::poison_scratch() {
  for (const auto& worker : workers_) worker->poisons_ = true;
}

std::vector<int64_t> Team::by_falling_cost(std::span<const int64_t> costs) {
  std::vector<int64_t> order(costs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t task) { return costs[task]; });
  return order;
}

void Team::run(int64_t count, const void* context, Call call) {
  if (log_ == nullptr) return share_out(count, context, call, nullptr);
  const WorkTimer timer;
  Burst& burst = log_->emplace_back(Burst{.tasks = std::vector<TimedWork>(count)});
  share_out(count, context, call, burst.tasks.data());
  burst.caller = timer.so_far();
}

void Team::share_out(int64_t count, const void* context, Call call, TimedWork* times) {
  const int threads = count > 1 ? size() : 1;
  for (int thread = 0; thread < threads; ++thread) {
    workers_[thread]->next_task_.store(count * thread / threads, std::memory_order_relaxed);
    workers_[thread]->end_task_ = count * (thread + 1) / threads;
  }
  auto work = [&](int thread) {
    [[maybe_unused]] const FlushSubnormals flush;
    Worker& worker = *workers_[thread];
    for (int offset = 0; offset < threads; ++offset) {
      Worker& owner = *workers_[(thread + offset) % threads];
      while (owner.next_task_.load(std::memory_order_relaxed) < owner.end_task_) {
        const int64_t task = owner.next_task_.fetch_add(1, std::memory_order_relaxed);
        if (task >= owner.end_task_) break;
        worker.begin_task();
        const auto timer = times != nullptr ? std::optional(WorkTimer()) : std::nullopt;
        call(context, worker, task);
        if (timer) times[task] = timer->so_far(thread);
      }
    }
  };
  if (threads == 1) return work(0);
  pool_.run([](void* closure, int thread) { (*static_cast<decltype(work)*>(closure))(thread); },
            &work);
}

}  // namespace bevatron::cpu
