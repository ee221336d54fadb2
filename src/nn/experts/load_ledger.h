#pragma once

#include <span>
#include <vector>

#include "comm/mesh.h"
#include "params/param.h"

namespace bevatron {

/// How a step's tokens went to the experts, over all ranks.
struct ExpertLoads {
  std::vector<std::vector<int64_t>> by_layer;  ///< The assignments that each expert kept.
  int64_t dropped = 0;
};

/// Counts the routers' assignments over a step, in host memory, and then moves what follows from
/// the counts: the experts' biases, and the shares that the global balancing loss starts from.
/// Every rank ends a step with the counts of all routers, which are numbered through the model.
class LoadLedger {
 public:
  LoadLedger(Backend& backend, int64_t routers, int64_t experts, double bias_rate);

  /// For a router on this rank that has one.
  void watch_bias(int64_t router, const Param& bias) { biases_.emplace_back(router, &bias); }
  /// `kept` is after the bias, the groups and dropping, and `plain` before them.
  void count(int64_t router, std::span<const double> kept, std::span<const double> plain);
  /// Collective. A step that was not `applied` changes nothing.
  ExpertLoads close_step(Mesh& mesh, bool applied);

  /// fp32 [routers, experts] on the host: the previous step's shares of the plain choices, which
  /// start even. A checkpoint holds them.
  const Tensor& earlier_shares() const { return earlier_shares_; }

 private:
  std::span<double> kept_of(int64_t router) {
    return std::span(counts_).subspan(2 * router * experts_, experts_);
  }
  std::span<double> plain_of(int64_t router) {
    return std::span(counts_).subspan((2 * router + 1) * experts_, experts_);
  }
  void move_bias(std::span<const double> kept, const Tensor& bias) const;

  Backend& backend_;
  int64_t experts_;
  double bias_rate_;
  std::vector<double> counts_;  ///< Whole numbers, so their sum is the same in any order.
  Tensor earlier_shares_;
  std::vector<std::pair<int64_t, const Param*>> biases_;
};

}  // namespace bevatron
