#pragma once

#include <functional>

#include "data/jinja/value.h"

namespace bevatron::jinja {

/// A `for` over items, and the `loop` variable within it.
class Loop final : public Object {
 public:
  using Condition = std::function<bool(const Value&)>;

  /// As in Jinja, an item meets the condition, if any, only when the loop first needs it.
  Loop(std::vector<Value> items, Condition condition)
      : items_(std::move(items)), condition_(std::move(condition)) {}

  /// Goes to the next item, and gives it.
  std::optional<Value> advance();
  /// Frees the items, and the condition with what it views.
  void finish();

  Value attribute(Run& run, std::string_view name) override;

 private:
  /// Whether so many items pass the condition.
  bool has(size_t count);

  std::vector<Value> items_;  ///< Those that passed have moved to the front.
  Condition condition_;
  size_t passed_ = 0;
  size_t tested_ = 0;
  size_t number_ = 0;  ///< Of the present item, from 1.
};

}  // namespace bevatron::jinja
