#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "backend/backend.h"

namespace bevatron {

/// Where the gradient of one value collects. Copies share it. A default-constructed slot belongs
/// to a value that needs no gradient.
class GradSlot {
 public:
  static GradSlot make() {
    GradSlot slot;
    slot.sum_ = std::make_shared<Tensor>();
    return slot;
  }

  bool wanted() const { return sum_ != nullptr; }
  /// Never writes into `grad`, so one tensor may be given to several slots.
  void add(Backend& backend, const Tensor& grad) const;
  /// Empties the slot. The result is absent if nothing was added.
  Tensor take() const { return sum_ ? std::exchange(*sum_, {}) : Tensor(); }

 private:
  std::shared_ptr<Tensor> sum_;
};

/// Gives a forward value back to the backward pass.
using Saved = std::function<Tensor()>;

/// A value of the forward pass.
struct Var {
  Tensor value;
  GradSlot grad;
  /// Set where the value follows cheaply from what its producer keeps anyway.
  Saved replay;

  /// What a backward node holds to get this value later; with a replay, that is no memory.
  Saved save() const {
    return replay ? replay : [kept = value] { return kept; };
  }
};

/// The backward nodes of one microbatch. A node's captures are all that it saves, and they are
/// freed as soon as it has run.
class Tape {
 public:
  using Node = std::function<void()>;

  /// A tape that does not record makes every op a plain forward pass.
  explicit Tape(bool recording) : recording_(recording) {}

  bool recording() const { return recording_; }
  Var track(Tensor value) const {
    return {std::move(value), recording_ ? GradSlot::make() : GradSlot()};
  }
  void record(Node node) {
    if (recording_) nodes_.push_back(std::move(node));
  }
  /// Runs the nodes, last first.
  void backward();

 private:
  bool recording_;
  std::vector<Node> nodes_;
};

/// Computes body(x) without keeping anything but `saved_input`, and computes it again in the
/// backward pass. `body` must give the same result both times.
Var recompute(Tape& tape, Backend& backend, const Var& x, Saved saved_input,
              std::function<Var(Tape&, const Var&)> body);

}  // namespace bevatron
