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
    slot.state_ = std::make_shared<State>();
    return slot;
  }

  bool wanted() const { return state_ != nullptr; }
  /// Never writes into `grad`, so one tensor may be given to several slots. `row_sum` is optional,
  /// and gets the SumRows of `grad`: at once, or from a taker that has promised it.
  void add(Backend& backend, const Tensor& grad, const GradientSink& row_sum = {}) const;
  /// Empties the slot. The result is absent if nothing was added.
  Tensor take() const;

  /// Says that the next to empty the slot will call take_with_row_sum(), and do so before any
  /// parameter's gradient is read.
  void promise_row_sum() const {
    if (state_) state_->promised = true;
  }
  /// The gradient, and where the taker must leave the sum of its rows, if anywhere.
  std::pair<Tensor, GradientSink> take_with_row_sum() const;

  bool operator==(const GradSlot&) const = default;

 private:
  struct State {
    Tensor sum;
    GradientSink row_sum;
    bool promised = false;
  };

  std::shared_ptr<State> state_;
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

/// What is left of a backward node's work once it has a forward value.
using ValueUse = std::function<void(const Tensor& value)>;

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
    lender_ = {};
  }

  /// Records the node of `y`, whose kernel can write y's value again in passing, which spares the
  /// replay. If the node is given a use, it calls that with the value, and may overwrite y's
  /// gradient.
  void record_lender(const Var& y, std::function<void(const ValueUse& use)> node);
  /// Null unless the last node is the lender of `x`. Otherwise the node that is recorded next may
  /// leave a use there instead of a replay, if it gives `x` a gradient that nothing else holds.
  std::shared_ptr<ValueUse> lender_of(const Var& x) const {
    return x.replay && x.grad == lender_.slot ? lender_.use : nullptr;
  }

  /// Runs the nodes, last first.
  void backward();

 private:
  struct Lender {
    GradSlot slot;
    std::shared_ptr<ValueUse> use;
  };

  bool recording_;
  std::vector<Node> nodes_;
  Lender lender_;
};

/// Computes body(x) without keeping anything but `saved_input`, and computes it again in the
/// backward pass. `body` must give the same result both times.
Var recompute(Tape& tape, Backend& backend, const Var& x, Saved saved_input,
              std::function<Var(Tape&, const Var&)> body);

}  // namespace bevatron
