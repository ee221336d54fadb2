#pragma once

#include <optional>
#include <string>

#include "nn/experts/experts.h"
#include "nn/experts/router.h"

namespace bevatron {

struct MixtureConfig {
  Mixture mixture;
  MlpConfig dense;     ///< The MLP that it replaces. Its experts differ only in width.
  int64_t number = 0;  ///< Among the model's routers.
  bool recompute_shared = false;

  MlpConfig expert() const;
  MlpConfig shared() const;
  /// For each token of a forward pass.
  int64_t multiplications() const {
    return mixture.router.chosen * expert().multiplications() + shared().multiplications();
  }
};

/// The feed-forward branch: dropout(the weighted sum of a token's experts + the shared MLP).
/// Tensor parallelism needs sequence parallelism here, so that each token is on one rank.
class MixtureOfExperts {
 public:
  MixtureOfExperts(const LayerContext& context, const std::string& prefix,
                   const MixtureConfig& config);

  Branch operator()(const Pass& pass, const Var& x) const;

 private:
  Var routed(const Pass& pass, Var x) const;
  Branch shared(const Pass& pass, const Var& x) const;
  Var with_shared(const Pass& pass, const Var& x, const Var& sum) const;

  const LayerContext& context_;
  bool weighs_input_;
  bool recompute_shared_;
  DropoutSite dropout_;
  Router router_;
  Experts experts_;
  std::optional<Mlp> shared_;
  std::optional<ReplicatedLinear> shared_gate_;
};

}  // namespace bevatron
