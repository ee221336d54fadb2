#pragma once

#include "backend/cpu/team.h"
#include "ops/ops.h"

namespace bevatron::cpu {

/// bf16 products on the CPU's own bf16 instructions (AVX-512 BF16, AMX), through oneDNN. The
/// library is large and starts an OpenMP runtime, so it is loaded only for a run that uses them.
class Bf16Units {
 public:
  /// Whether it has such instructions that our own kernels do not use.
  static bool on_this_cpu();

  /// Throws if oneDNN is not installed, or declines bf16 products here.
  Bf16Units();

  /// Whether `op` is a bf16 product that is large enough to gain.
  static bool suits(const Matmul& op);
  void matmul(Team& team, const Matmul& op) const;
  /// The block of the output at (row, col). Its status is for check(), once the threads are done.
  int multiply_block(Worker& worker, const Matmul& op, int64_t row, int64_t col, Shape block) const;
  static void check(int status);

 private:
  /// Row-major c = alpha a b + beta c in fp32; returns 0 on success.
  using Gemm = int (*)(char transpose_a, char transpose_b, int64_t m, int64_t n, int64_t k,
                       float alpha, const void* a, int64_t a_stride, const void* b,
                       int64_t b_stride, float beta, float* c, int64_t c_stride);

  bool multiplies() const;

  Gemm gemm_ = nullptr;
  void (*set_thread_count_)(int) = nullptr;
};

}  // namespace bevatron::cpu
