#pragma once

#include <optional>

#include "backend/cpu/bf16_units.h"
#include "backend/cpu/row_blocks.h"
#include "backend/host_backend.h"

namespace bevatron::cpu {

/// The tuned CPU backend. Its ops are defined in the files beside this one.
class CpuBackend final : public HostBackend {
 public:
  explicit CpuBackend(int threads, const Kernels& kernels = supported_kernels().front())
      : team_(kernels, threads) {}

  /// Sends the products of `operands` to oneDNN from now on. Throws if it is missing or declines.
  void use_bf16_units(DType operands = DType::bf16,
                      std::unique_ptr<onednn::Library> library = onednn::open_library()) {
    bf16_units_.emplace(team_, operands, std::move(library));
  }

  void poison_scratch() { team_.poison_scratch(); }

  std::string description() const override;
  DeviceLimits measure_limits(DType factors) override;
  void log_bursts(std::vector<Burst>* log) override { team_.log_bursts(log); }
  bool rounds_attention_weights() const override { return team_.kernels().product.takes_pairs; }

  void run_any(AnyOp any) override {
    std::visit([this](const auto* op) { compute(*op); }, any);
  }

 private:
#define BEVATRON_DECLARE(Op) void compute(const Op& op);
  BEVATRON_FOR_EACH_OP(BEVATRON_DECLARE)
#undef BEVATRON_DECLARE

  /// Adds up fp32 `partials`, which hold a row for each task of an earlier pass, in order.
  void sum_partials(const Tensor& partials, const GradientSink& out);

  /// Adds body(worker, first, end) over ranges of `count` items to `total`, in order.
  template <class Body>
  void sum_ranges(int64_t count, int64_t step, const Tensor& total, const Body& body) {
    const Tensor partials = empty(DType::f64, {ceil_div(count, step)});
    const auto sums = partials.values<double>();
    team_.for_ranges(count, step, [&](Worker& worker, int64_t first, int64_t end) {
      sums[first / step] = body(worker, first, end);
    });
    for (const double sum : sums) *total.data<double>() += sum;
  }

  Team team_;
  std::optional<Bf16Units> bf16_units_;
  std::optional<double> bytes_per_second_;  ///< Of memory, once it is measured.
};

/// The whole product on one thread, with the bits that any number of them would give.
void multiply_alone(Worker& worker, const Matmul& op);

/// The dropout of one token's row.
inline RowDropout dropout_of(const Dropout& dropout, int64_t token) {
  if (!dropout) return {};
  return {dropout.key.with(*dropout.token_keys.data<int64_t>(token)), 0, dropout.threshold(),
          dropout.keep_scale()};
}

}  // namespace bevatron::cpu
