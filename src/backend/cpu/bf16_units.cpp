#include "backend/cpu/bf16_units.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {
namespace {

// Fixed, so that the order of summation does not depend on the number of threads.
constexpr Shape kBlock{512, 256};
constexpr int64_t kShortestSide = 16;

}  // namespace

bool Bf16Units::on_this_cpu() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16") != 0 &&
         !supported_kernels().front().product.takes_pairs;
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
    if (gemm_ != nullptr) break;
  }
  if (gemm_ == nullptr) fail("oneDNN is not installed; on Debian, install libdnnl-dev");
  if (!multiplies()) {
    fail("oneDNN declines bf16 products, as it does where ONEDNN_MAX_CPU_ISA is below AVX512_CORE");
  }
}

bool Bf16Units::multiplies() const {
  constexpr int64_t kSide = kShortestSide;
  constexpr uint16_t kOne = 0x3f80;
  std::array<uint16_t, kSide * kSide> ones{};
  ones.fill(kOne);
  if (set_thread_count_ != nullptr) set_thread_count_(1);
  for (const std::string_view layout : {"NN", "NT", "TN", "TT"}) {
    std::array<float, kSide * kSide> sums{};
    const int status = gemm_(layout[0], layout[1], kSide, kSide, kSide, 1, ones.data(), kSide,
                             ones.data(), kSide, 0, sums.data(), kSide);
    if (status != 0 || std::ranges::count(sums, float{kSide}) != std::ssize(sums)) return false;
  }
  return true;
}

bool Bf16Units::suits(const Matmul& op) {
  return op.a.dtype() == DType::bf16 && op.b.dtype() == DType::bf16 &&
         std::min({op.out.rows(), op.out.cols(), op.depth()}) >= kShortestSide;
}

void Bf16Units::matmul(Team& team, const Matmul& op) const {
  const int64_t across = ceil_div(op.out.cols(), kBlock.cols);
  std::atomic<int> failure = 0;
  team.for_tasks(ceil_div(op.out.rows(), kBlock.rows) * across, [&](Worker& worker, int64_t task) {
    const int64_t row = task / across * kBlock.rows;
    const int64_t col = task % across * kBlock.cols;
    const Shape block{std::min(kBlock.rows, op.out.rows() - row),
                      std::min(kBlock.cols, op.out.cols() - col)};
    if (const int status = multiply_block(worker, op, row, col, block)) failure = status;
  });
  check(failure);
}

int Bf16Units::multiply_block(Worker& worker, const Matmul& op, int64_t row, int64_t col,
                              Shape block) const {
  const bool accumulates = op.addend && op.addend.address() == op.out.address();
  const bool in_place = op.out.dtype() == DType::f32 && !op.bias && (accumulates || !op.addend);
  float* sums = in_place ? op.out.data<float>(row) + col : worker.scratch(block.count());
  if (set_thread_count_ != nullptr) set_thread_count_(1);
  const int status = gemm_(
      op.transpose_a ? 'T' : 'N', op.transpose_b ? 'T' : 'N', block.rows, block.cols, op.depth(), 1,
      op.transpose_a ? op.a.address(0, row) : op.a.address(row), op.a.row_stride(),
      op.transpose_b ? op.b.address(col) : op.b.address(0, col), op.b.row_stride(),
      in_place && accumulates ? 1 : 0, sums, in_place ? op.out.row_stride() : block.cols);
  if (!in_place) finish_product(worker, op, sums, row, col, block);
  return status;
}

void Bf16Units::check(int status) {
  if (status != 0) fail("oneDNN's bf16 product failed with status {}", status);
}

}  // namespace bevatron::cpu
