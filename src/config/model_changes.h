#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "checkpoint/checkpoint.h"
#include "config/findings.h"

namespace bevatron {

/// Applies flags to a model that starts as the checkpoint's, or as the defaults.
class ModelChanges {
 public:
  ModelChanges(const Flags& given, const CheckpointInfo* checkpoint, Findings& found)
      : flags(given), saved(checkpoint), findings(found) {
    if (saved != nullptr) model = saved->model;
  }

  /// Sets a field of `model` as `flag` asks. Against a checkpoint, a change to the shape of any
  /// tensor is a problem, and any other change gets a warning.
  template <class T>
  void set(std::string_view flag, T& field, const T& wanted) {
    const T before = std::exchange(field, wanted);
    if (saved == nullptr || before == wanted) return;
    if (!allows(flag, conflict(flag, wanted, before))) field = before;
  }

  // Each of these sets the field only if the flag is given.
  void take(std::string_view flag, int64_t& field) {
    if (flags.has(flag)) set(flag, field, *flags.integer(flag));
  }
  void take(std::string_view flag, double& field) {
    if (flags.has(flag)) set(flag, field, *flags.real(flag));
  }
  template <class T>
  void take(std::string_view toggle, T& field, T value) {
    if (flags.has(toggle)) set(toggle, field, value);
  }
  template <class Enum>
  void choose(std::string_view flag, Enum& field) {
    take(flag, field, flags.choice<Enum>(flag));
  }
  /// The number of layers must have been read.
  void take_layers(std::string_view flag, const LayerSpelling& spelling, LayerSet& field);

  const Flags& flags;
  const CheckpointInfo* saved;  ///< Null for a fresh model.
  Findings& findings;
  ModelSpec model;
  bool saved_wins = false;  ///< Unless a flag follows --overrides.

 private:
  static std::string show(int64_t value) { return std::to_string(value); }
  static std::string show(double value) { return fmt::format("{}", value); }
  static std::string show(std::optional<double> value);
  static std::string show(NormKind kind);
  static std::string show(PositionKind kind);
  static std::string show(Activation kind);
  static std::string show(const std::optional<Llama3Scaling>& scaling);

  template <class T>
  std::string conflict(std::string_view flag, const T& wanted, const T& before) const {
    const std::string folder = saved->folder.string();
    if constexpr (std::is_same_v<T, bool>) {
      return fmt::format("{} is given, but {} was made without it", flag, folder);
    } else if constexpr (requires { show(wanted); }) {
      return fmt::format("{} asks for {}, but {} has {}", flag, show(wanted), folder, show(before));
    } else {
      return fmt::format("{} is not as in {}", flag, folder);
    }
  }

  /// Reports the change that `model` has just had, and says whether it may stay.
  bool allows(std::string_view flag, const std::string& conflict);
};

/// Each applies one group of flags, after the model's sizes and the kind of its positions.
void read_layer_options(ModelChanges& changes);
void read_rotary(ModelChanges& changes, int64_t seq_length);
/// After both: refuses rotary flags that no layer would follow.
void refuse_unused_rotary(ModelChanges& changes);

}  // namespace bevatron
