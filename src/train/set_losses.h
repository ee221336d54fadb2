#pragma once

#include <map>
#include <mutex>

#include "objectives/objective.h"

namespace bevatron {

/// Stands in for the source and the objective of an evaluation, and keeps the totals of each set of
/// a blend apart. Microbatches stay as they are: only the output layer runs set by set.
class SetLosses final : public BatchSource, public Objective {
 public:
  /// Both must outlive it. The objective's weights count tokens.
  SetLosses(const BatchSource& source, const Objective& objective, int64_t sets)
      : source_(source), objective_(objective), sets_(sets) {}

  Sample sample(int64_t number) const override;
  int loading_threads() const override { return source_.loading_threads(); }

  /// The objective's totals, set after set. Each context rank has those of its own tokens.
  ObjectiveTraits traits() const override { return {sets_ * objective_.traits().totals}; }
  void add_loss(const Prediction& prediction, const Tensor& totals,
                float gradient_scale) const override;

  /// Ends a batch, and gives the weight of each set's tokens that this rank has scored in it.
  std::vector<double> take_weights();

 private:
  const BatchSource& source_;
  const Objective& objective_;
  int64_t sets_;
  mutable std::mutex mutex_;
  mutable std::map<int64_t, int64_t> set_of_sample_;
  mutable std::vector<double> weights_ = std::vector<double>(sets_);
};

}  // namespace bevatron
