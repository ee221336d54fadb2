#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "backend/backend.h"

namespace bevatron {

/// One step for some neighbouring elements of the parameters. All tensors are flat, and all but
/// `narrow` are fp32. How the elements are divided among ranks is not the rule's concern.
struct Update {
  Tensor master;
  Tensor grad;
  std::vector<Tensor> states;  ///< In the order of UpdateRule::states, or of MatrixRule's.
  Tensor narrow;               ///< If present, it must become a copy of the new master weights.
  StepGuard guard;             ///< Every op that writes must take it.
  double lr = 0;
  double weight_decay = 0;           ///< Of these elements: vectors have none.
  ElementRuns undecayed;             ///< Exceptions to that, for a rule that takes them.
  int64_t step = 1;                  ///< From 1, without the steps that were skipped.
  std::span<const double> settings;  ///< In the order of UpdateRule::flags.
};

/// How an optimizer moves the layers' matrices, where it needs each of them whole.
struct MatrixRule {
  size_t first_state;  ///< The rule's states from this one on are theirs, and the others are not.
  /// Moves the states, and leaves a direction in place of the gradient. It gets no weights.
  void (*aim)(Backend& backend, const Update& update);
  /// Whether attention's queries, keys and values are matrices of their own.
  bool (*separates)(std::span<const double> settings);
  /// Changes the fp32 direction of one whole matrix, whose rows and columns are in any order.
  void (*transform)(Backend& backend, const Tensor& direction, std::span<const double> settings);
  /// Moves the weights by that, which it gets as the gradient. It gets no states.
  void (*apply)(Backend& backend, const Update& update);
};

/// How an optimizer moves the weights. Each file of rules/ defines one.
struct UpdateRule {
  std::string_view name;   ///< As checkpoints spell it, and mostly --optimizer.
  std::string_view title;  ///< For people.
  /// What it keeps for each weight, starting from zero. In a checkpoint, each is the prefix of the
  /// weight's name.
  std::vector<std::string_view> states;
  std::optional<size_t> divisor;  ///< The state that it divides by, which must not round to zero.
  /// Those that give its settings: a number, a choice's place in its list, or 1 for a switch.
  std::vector<std::string_view> flags;
  void (*apply)(Backend& backend, const Update& update);
  std::optional<MatrixRule> matrices;  ///< It takes the place of `apply` for those.
  bool takes_undecayed = false;        ///< Whether `apply` honours Update::undecayed.

  /// Whether a weight has that state, given whether `matrices` moves it.
  bool keeps(size_t state, bool whole_matrix) const {
    return !matrices || (state >= matrices->first_state) == whole_matrix;
  }
};

/// The first is the default.
std::span<const UpdateRule> update_rules();
/// Null if there is none of that name.
const UpdateRule* find_update_rule(std::string_view name);
/// The name of the weight that a checkpoint's tensor is a rule's state for; otherwise `name`.
std::string_view without_state_prefix(std::string_view name);

}  // namespace bevatron
