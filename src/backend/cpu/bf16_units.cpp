#include "backend/cpu/bf16_units.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <optional>

#include "backend/cpu/onednn/tiled_product.h"
#include "tensor/host.h"

namespace bevatron::cpu {
namespace {

using onednn::TiledProduct;

constexpr int64_t kShortestSide = 16;
// Groups differ in size, so they are cut finer than the threads need.
constexpr int kGroupPartsPerThread = 4;

/// So small that their products and sums are exact.
Tensor small_integers(DType dtype, Shape shape) {
  Tensor values = Tensor::on_host(dtype, shape);
  for (int64_t row = 0; row < shape.rows; ++row) {
    for (int64_t col = 0; col < shape.cols; ++col) {
      set_element(values, row, col, static_cast<double>((row * row + 3 * col + row * col) % 7 - 3));
    }
  }
  return values;
}

void multiply_together(Team& team, const std::vector<TiledProduct>& products) {
  double total = 0;
  for (const TiledProduct& product : products) total += product.multiplications();
  const int wanted = team.size() * (products.size() > 1 ? kGroupPartsPerThread : 1);
  std::vector<std::pair<const TiledProduct*, TiledProduct::Part>> tasks;
  for (const TiledProduct& product : products) {
    const double share = std::ceil(product.multiplications() / total * wanted);
    for (const TiledProduct::Part& part : product.parts(static_cast<int64_t>(share))) {
      tasks.emplace_back(&product, part);
    }
  }
  std::mutex mutex;
  std::optional<std::string> failure;
  team.for_tasks(std::ssize(tasks), [&](Worker& worker, int64_t index) {
    try {
      tasks[index].first->multiply(worker, tasks[index].second);
    } catch (const std::exception& error) {
      const std::scoped_lock lock(mutex);
      failure = error.what();
    }
  });
  if (failure) fail("a product in oneDNN failed: {}", *failure);
}

}  // namespace

bool Bf16Units::on_this_cpu() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16") != 0 &&
         !supported_kernels().front().product.takes_pairs;
#else
  return false;
#endif
}

Bf16Units::Bf16Units(Team& team, DType operands, std::unique_ptr<onednn::Library> library)
    : operands_(operands), primitives_(std::move(library)) {
  require(operands == DType::bf16 || operands == DType::f32, "oneDNN's tiles are bf16 or fp32");
  constexpr Shape kOut{32, 64};
  constexpr int64_t kDepth = 64;
  Matmul trial{.a = small_integers(operands, {kOut.rows, kDepth}),
               .b = small_integers(operands, {kDepth, kOut.cols}),
               .out = Tensor::on_host(DType::f32, kOut),
               .bias = small_integers(operands, {kOut.cols}),
               .addend = small_integers(DType::f32, kOut)};
  if (!multiply(team, trial)) {
    fail(
        "oneDNN has no fast {} product here, as where ONEDNN_MAX_CPU_ISA is below "
        "AVX512_CORE_BF16",
        name_of(operands));
  }
  const Tensor actual = std::exchange(trial.out, Tensor::on_host(DType::f32, kOut));
  trial.reference();
  if (!std::ranges::equal(actual.values<float>(), trial.out.values<float>())) {
    fail("oneDNN got a trial product wrong; install another version of it");
  }
}

bool Bf16Units::suits(const GroupedMatmul& group) const {
  const Matmul& op = group.all;
  const int64_t depth = op.transpose_a && group.a_ids ? group.a_ids.rows() : op.depth();
  return op.a.dtype() == operands_ && op.b.dtype() == operands_ && !op.a_scale &&
         std::min({op.out.rows(), op.out.cols(), depth}) >= kShortestSide;
}

std::vector<GroupedMatmul> Bf16Units::multiply(Team& team,
                                               const std::vector<GroupedMatmul>& groups) {
  std::vector<TiledProduct> products;
  std::vector<GroupedMatmul> others;
  for (const GroupedMatmul& group : groups) {
    if (suits(group)) {
      if (products.emplace_back(group, std::ssize(groups), primitives_).is_supported()) continue;
      products.pop_back();
    }
    others.push_back(group);
  }
  if (!products.empty()) multiply_together(team, products);
  return others;
}

}  // namespace bevatron::cpu
