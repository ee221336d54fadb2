#include "backend/cpu/bf16_units.h"

#include <dlfcn.h>

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {
namespace {

// Fixed, so that the order of summation does not depend on the number of threads.
constexpr Shape kBlock{512, 256};

}  // namespace

bool Bf16Units::on_this_cpu() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16") != 0;
#else
  return false;
#endif
}

Bf16Units::Bf16Units() {
  // Never closed: its OpenMP runtime keeps state in every thread that has called it.
  for (const char* name : {"libdnnl.so.3", "libdnnl.so.2"}) {
    void* library = ::dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) continue;
    gemm_ = reinterpret_cast<Gemm>(::dlsym(library, "dnnl_gemm_bf16bf16f32"));
    set_thread_count_ = reinterpret_cast<void (*)(int)>(::dlsym(library, "omp_set_num_threads"));
    if (gemm_ != nullptr) return;
  }
  fail("oneDNN (libdnnl) is not installed");
}

bool Bf16Units::suits(const Matmul& op) {
  return op.a.dtype() == DType::bf16 && op.b.dtype() == DType::bf16 &&
         std::min({op.out.rows(), op.out.cols(), op.depth()}) >= 16;
}

void Bf16Units::matmul(Team& team, const Matmul& op) const {
  const int64_t across = ceil_div(op.out.cols(), kBlock.cols);
  std::atomic<int> failure = 0;
  team.for_tasks(ceil_div(op.out.rows(), kBlock.rows) * across, [&](Worker& worker, int64_t task) {
    const int64_t row = task / across * kBlock.rows;
    const int64_t col = task % across * kBlock.cols;
    const Shape block{std::min(kBlock.rows, op.out.rows() - row),
                      std::min(kBlock.cols, op.out.cols() - col)};
    float* sums = worker.scratch(block.count());
    if (set_thread_count_ != nullptr) set_thread_count_(1);
    const int status =
        gemm_(op.transpose_a ? 'T' : 'N', op.transpose_b ? 'T' : 'N', block.rows, block.cols,
              op.depth(), 1, op.transpose_a ? op.a.address(0, row) : op.a.address(row),
              op.a.row_stride(), op.transpose_b ? op.b.address(col) : op.b.address(0, col),
              op.b.row_stride(), 0, sums, block.cols);
    if (status != 0) failure = status;
    finish_product(worker, op, sums, row, col, block);
  });
  if (failure != 0) fail("oneDNN's bf16 product failed with status {}", failure.load());
}

}  // namespace bevatron::cpu
