#pragma once

#include "backend/async_backend.h"
#include "backend/cuda/attention/router.h"

namespace bevatron::cuda {

/// The GPU backend. Its ops only queue work; they are defined in the files beside this one.
class CudaBackend : public AsyncBackend {
 public:
  /// Without `attention`, all attention is composed.
  CudaBackend(std::unique_ptr<Gpu> gpu, const BlasLibrary& blas,
              std::unique_ptr<AttentionLibrary> attention, const CudaOptions& options,
              const Log& log);
  ~CudaBackend() override;

  std::string description() const override;
  DeviceLimits measure_limits(DType factors) override;
  int64_t memory_available() const override;

  void run_any(AnyOp any) override {
    std::visit([this](const auto* op) { compute(*op); }, any);
  }

 private:
#define BEVATRON_DECLARE(Op) void compute(const Op& op);
  BEVATRON_FOR_EACH_OP(BEVATRON_DECLARE)
#undef BEVATRON_DECLARE

  void launch(const Kernel& kernel) { site_.gpu.launch(kernel); }

  /// Room for each strip's share of a sum over the rows of x; absent if the sum is not wanted.
  /// Where x has several runs of columns as wide as the sum, each has strips of its own.
  Tensor strips_for(const Tensor& x, const GradientSink& sink);
  /// Up to three sums in one launch. The strips of those that are wanted have one shape.
  void sum_strips(std::initializer_list<std::pair<Tensor, GradientSink>> sums);
  void sum_strips(const Tensor& strips, const GradientSink& sink) { sum_strips({{strips, sink}}); }
  void measure(const Tensor& x, bool count_zeros, const Tensor& total);

  Site site_;
  Products products_;
  AttentionRouter attention_;
};

}  // namespace bevatron::cuda
