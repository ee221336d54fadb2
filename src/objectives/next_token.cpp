#include "objectives/objective.h"

namespace bevatron::objectives {
namespace {

/// The cross entropy of each label, by its loss mask. Loss and gradients share one pass over the
/// logits.
class NextToken final : public Objective {
 public:
  double weight(const Microbatch& batch) const override { return batch.loss_weight(); }

  void add_loss(const Prediction& prediction, const Tensor& total,
                float gradient_scale) const override {
    const auto& [backend, pass, batch, output, states] = prediction;
    output.add_loss(
        pass, states,
        make_loss_target(backend, batch.labels, batch.loss_mask, total, gradient_scale));
  }
};

}  // namespace

std::shared_ptr<const Objective> next_token() { return std::make_shared<NextToken>(); }

}  // namespace bevatron::objectives
