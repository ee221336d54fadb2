#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/chat/field.h"

namespace bevatron::serve {

struct ToolCall {
  std::string name;
  std::string arguments;  ///< A JSON object.

  bool operator==(const ToolCall&) const = default;
};

/// Parts an answer into words and calls, in any of the forms that docs/reference/serving.md lists.
/// What is not a whole call of an offered tool stays text. How the answer is cut changes nothing.
class ToolCallFinder {
 public:
  /// `tools`, in OpenAI's form, must outlive this. Without any, all text passes at once.
  explicit ToolCallFinder(std::span<const Field> tools) : tools_(tools) {}

  /// Gives what can no longer be part of a call. From a call's opening on, all is held back.
  std::string add(std::string_view piece);

  struct Rest {
    std::string text;
    std::vector<ToolCall> calls;
  };
  Rest finish();

 private:
  std::span<const Field> tools_;
  std::string held_;
  bool at_start_ = true;  ///< Nothing has been passed on.
  bool holds_all_ = false;
};

}  // namespace bevatron::serve
