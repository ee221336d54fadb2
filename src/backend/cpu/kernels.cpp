#include "backend/cpu/kernels.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <utility>

#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "base/numbers.h"
#include "base/simd_targets.h"
#include "tensor/float_formats.h"

// Highway includes this file again for each target.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels.cpp"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bevatron::cpu::HWY_NAMESPACE {
namespace {

#include "backend/cpu/simd/vector-inl.h"

#include "backend/cpu/simd/terms-inl.h"

#include "backend/cpu/simd/convert-inl.h"
#include "backend/cpu/simd/twins-inl.h"

#include "backend/cpu/simd/activation-inl.h"
#include "backend/cpu/simd/delta-inl.h"
#include "backend/cpu/simd/norm-inl.h"
#include "backend/cpu/simd/product-inl.h"
#include "backend/cpu/simd/rows-inl.h"
#include "backend/cpu/simd/softmax-inl.h"

#include "backend/cpu/simd/packing-inl.h"

#include "backend/cpu/simd/attention-inl.h"
#include "backend/cpu/simd/divergence-inl.h"
#include "backend/cpu/simd/in-place-inl.h"
#include "backend/cpu/simd/padded-product-inl.h"
#include "backend/cpu/simd/typed-inl.h"

constexpr Kernels kKernels{
    .product = {kLanes, kPanelWidth, multiply, pack, pack_transposed, pack_stripes,
                multiply_in_place, multiply_mirrored, dot_pairs, multiply_in_registers},
    .convert = {widen, narrow, quantize, pair_rows},
    .row = {dropout_add, dot, scale, scale_backward, normal, sum_squares, adamw},
    .typed = kKernelsByType,
    .softmax = {softmax_stats, adjust_logits, exp_slope},
    .attention = {multiply_padded, attention_weights, attention_finish, attention_gradient,
                  pair_along, pair_down},
    .divergence = {divergence_sums, divergence_gradient},
    .delta = {convolve, convolve_backward, transpose, mix_rows, delta_gates, weigh_pairs,
              weigh_pairs_backward, solve},
};

}  // namespace
}  // namespace bevatron::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bevatron::cpu {

namespace {

/// Whether the best target should multiply pairs of bf16. Intel's cores gain only from AMX.
bool gains_from_pairs() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
#elif defined(__aarch64__)
  return (::getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#else
  return false;
#endif
}

}  // namespace

std::vector<Kernels> supported_kernels() {
  std::vector<Kernels> found;
  const auto offer = [&](std::string_view name, int64_t target, const Kernels* kernels,
                         bool takes_pairs = false) {
    if (kernels == nullptr || (HWY_SUPPORTED_TARGETS & target) == 0) return;
    found.push_back(*kernels);
    found.back().target = name;
    found.back().product.takes_pairs = takes_pairs;
  };
  constexpr int64_t kAnyCpu = ~int64_t{0};
#if defined(__aarch64__)
  if (gains_from_pairs()) offer("NEON BF16", kAnyCpu, HWY_CHOOSE_FALLBACK(kKernels), true);
  offer("NEON", kAnyCpu, HWY_CHOOSE_FALLBACK(kKernels));
#else
  if (gains_from_pairs()) offer("AVX-512 BF16", HWY_AVX3, HWY_CHOOSE_AVX3(kKernels), true);
  offer("AVX-512", HWY_AVX3, HWY_CHOOSE_AVX3(kKernels));
  offer("AVX2", HWY_AVX2, HWY_CHOOSE_AVX2(kKernels));
  offer("SSE4", HWY_SSE4, HWY_CHOOSE_SSE4(kKernels));
  offer("portable", kAnyCpu, HWY_CHOOSE_FALLBACK(kKernels));
  offer("emulated BF16", HWY_AVX2, HWY_CHOOSE_AVX2(kKernels), true);
  found.back().is_emulated = found.back().product.takes_pairs;
#endif
  return found;
}

}  // namespace bevatron::cpu
#endif
