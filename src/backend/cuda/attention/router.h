#pragma once

#include <map>
#include <optional>

#include "backend/cuda/attention/composed.h"
#include "backend/cuda/attention/fused.h"
#include "backend/cuda/gpus.h"

namespace bevatron::cuda {

/// Sends attention to the library where it has a plan that passes its probe, and says so where it
/// has none. The choice holds for both passes, since their dropout must agree.
class AttentionRouter {
 public:
  /// `library` may be null.
  AttentionRouter(std::unique_ptr<AttentionLibrary> library, Site& site, Products& products,
                  const CudaOptions& options)
      : library_(std::move(library)), site_(site), options_(options), composed_(site, products) {}

  std::string description() const;
  void forward(const Attention& op);
  void backward(const Attention& op, const AttentionGrads& grads);

 private:
  /// It refers to `segments`.
  std::optional<FusedAttention> fused_for(const Attention& op, std::span<const Segment> segments);
  AttentionPlan probed_plan(const AttentionShape& shape, const Attention& op,
                            std::span<const Segment> segments);

  std::unique_ptr<AttentionLibrary> library_;
  Site& site_;
  CudaOptions options_;
  ComposedAttention composed_;
  std::map<AttentionShape, AttentionPlan> plans_;  ///< With no passes where there is none.
};

}  // namespace bevatron::cuda
