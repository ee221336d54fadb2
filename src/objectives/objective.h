#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/microbatch.h"
#include "nn/output_layer.h"

namespace bevatron {

/// One microbatch at the end of a model.
struct Prediction {
  Backend& backend;
  const Pass& pass;
  const Microbatch& batch;
  const OutputLayer& output;
  const Var& states;               ///< What `output` reads.
  const Lesson* lesson = nullptr;  ///< Where the model has a teacher.
};

/// A number that is logged beside the loss.
struct NamedLoss {
  std::string name;
  double value = 0;  ///< NaN where there was nothing to measure.
};

struct Score {
  /// NOLINTNEXTLINE(google-explicit-constructor): a loss alone is a score.
  Score(double mean = 0, std::vector<NamedLoss> more = {}) : loss(mean), details(std::move(more)) {}

  double loss;
  std::vector<NamedLoss> details;
  std::vector<NamedLoss> by_set;  ///< Of those sets of a blend that had tokens in it.
};

struct ObjectiveTraits {
  int64_t totals = 1;  ///< How many sums it keeps. The first is not finite if the loss is not.
  /// Its weights count records and not tokens, and each context rank keeps the totals of all.
  bool judges_answers = false;
  /// The companions of a global batch run first, and all its ranks then start from their totals.
  bool needs_companions = false;
};

/// What training makes small: a sum of losses over a step, divided by the sum of their weights.
class Objective {
 public:
  virtual ~Objective() = default;

  virtual ObjectiveTraits traits() const { return {}; }
  virtual double weight(const Microbatch& batch) const { return batch.loss_weight(); }
  /// Adds the microbatch to the fp64 `totals`. On a recording tape, the backward pass then gives
  /// the gradient of `gradient_scale` times its sum of losses.
  virtual void add_loss(const Prediction& prediction, const Tensor& totals,
                        float gradient_scale) const = 0;
  /// From the sums over all ranks.
  virtual Score score(std::span<const double> totals, double weight) const {
    return weight > 0 ? totals[0] / weight : 0;
  }
};

// Each other file of this folder defines one.

std::shared_ptr<const Objective> next_token_objective();
/// DPO or KTO, for microbatches whose answers have their references.
std::shared_ptr<const Objective> preference_objective(const PreferenceRule& rule);
/// For a model with a teacher.
std::shared_ptr<const Objective> distillation_objective(const DistillationRule& rule);

/// In place of a loss, it keeps minus the log-probability of each answer.
class AnswerScorer final : public Objective {
 public:
  ObjectiveTraits traits() const override { return {.judges_answers = true}; }
  void add_loss(const Prediction& prediction, const Tensor& totals,
                float gradient_scale) const override;

  /// fp64 [answers] of each microbatch that has any, since the last call.
  std::vector<Tensor> take() { return std::exchange(losses_, {}); }

 private:
  mutable std::vector<Tensor> losses_;
};

}  // namespace bevatron
