#include "data/jinja/loop.h"

#include "data/jinja/builtins.h"

namespace bevatron::jinja {
namespace {

/// Its subject is the loop's index.
constexpr Builtin kCycle{"cycle", "*", [](Call& c) {
                           if (c.rest.listed.empty()) fail("cycle lacks an argument");
                           return c.rest.listed[*c.subject.as_integer() % c.rest.listed.size()];
                         }};

}  // namespace

bool Loop::has(size_t count) {
  while (passed_ < count && tested_ < items_.size()) {
    Value item = items_[tested_++];
    if (!condition_ || condition_(item)) items_[passed_++] = std::move(item);
  }
  return passed_ >= count;
}

std::optional<Value> Loop::advance() {
  if (!has(number_ + 1)) return std::nullopt;
  return items_[number_++];
}

void Loop::finish() { *this = Loop({}, nullptr); }

Value Loop::attribute(Run& run, std::string_view name) {
  if (number_ == 0) refuse("`loop` after its loop");
  const auto number = static_cast<int64_t>(number_);
  if (name == "index0") return number - 1;
  if (name == "index") return number;
  if (name == "first") return number == 1;
  if (name == "last") return !has(number_ + 1);
  if (name == "previtem") return number > 1 ? items_[number_ - 2] : Value();
  if (name == "nextitem") return has(number_ + 1) ? items_[number_] : Value();
  if (name == "depth" || name == "depth0") return int64_t{name == "depth" ? 1 : 0};
  if (name == "cycle") return bound(run, kCycle, number - 1);
  if (name == "changed") refuse("loop.changed");
  has(items_.size());
  const auto length = static_cast<int64_t>(passed_);
  if (name == "length") return length;
  if (name == "revindex0") return length - number;
  return name == "revindex" ? Value(length - number + 1) : Value();
}

}  // namespace bevatron::jinja
