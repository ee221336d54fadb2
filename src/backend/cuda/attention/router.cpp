#include "backend/cuda/attention/router.h"

#include "backend/cuda/attention/probe.h"

namespace bevatron::cuda {

std::string AttentionRouter::description() const {
  return library_ != nullptr ? library_->description() : "no cuDNN";
}

void AttentionRouter::forward(const Attention& op) {
  const std::vector<Segment> segments = segments_of(site_.backend, op);
  const auto fused = fused_for(op, segments);
  fused ? fused->forward(op) : composed_.forward(op);
}

void AttentionRouter::backward(const Attention& op, const AttentionGrads& grads) {
  const std::vector<Segment> segments = segments_of(site_.backend, op);
  const auto fused = fused_for(op, segments);
  fused ? fused->backward(op, grads) : composed_.backward(op, grads);
}

std::optional<FusedAttention> AttentionRouter::fused_for(const Attention& op,
                                                         std::span<const Segment> segments) {
  if (segments.empty() || op.query.count() == 0) return std::nullopt;
  if (size_of(op.query.dtype()) != 2 || op.head_size % 8 != 0) {
    site_.warn_once(
        "attention is composed of separate products, which is slow: cuDNN fuses it only under "
        "--bf16 or --fp16, for a head size that is a multiple of 8");
    return std::nullopt;
  }
  if (op.soft_cap > 0) {
    site_.warn_once(
        "attention is composed of separate products, which is slow: its scores have a soft cap");
    return std::nullopt;
  }
  if (library_ == nullptr) {
    if (!options_.may_fall_back) fail("cuDNN is not in use");
    return std::nullopt;
  }
  const AttentionShape shape =
      fused_shape(op, segments, site_.gpu.properties().capability, options_.deterministic);
  auto entry = plans_.find(shape);
  if (entry == plans_.end()) entry = plans_.emplace(shape, probed_plan(shape, op, segments)).first;
  if (entry->second.forward == nullptr) return std::nullopt;
  return FusedAttention(site_, entry->first, entry->second, segments);
}

AttentionPlan AttentionRouter::probed_plan(const AttentionShape& shape, const Attention& op,
                                           std::span<const Segment> segments) {
  const auto give_up = [&](const std::string& reason) {
    if (!options_.may_fall_back) {
      fail("attention with {}: {} {}", describe(shape), library_->description(), reason);
    }
    site_.warn_once(
        fmt::format("attention with {} is composed of separate products, which is "
                    "slow: {} {}",
                    describe(shape), library_->description(), reason));
    return AttentionPlan{};
  };
  AttentionPlan plan;
  try {
    plan = library_->plan(shape);
  } catch (const Error& error) {
    return give_up(fmt::format("has no kernel for it ({})", error.what()));
  }
  const std::string wrong =
      probe(site_.backend, op, FusedAttention(site_, shape, plan, segments).spoiling_scratch(),
            composed_);
  if (wrong.empty()) return plan;
  return give_up(fmt::format("gives a wrong {}; please report it", wrong));
}

}  // namespace bevatron::cuda
