#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/random.h"

namespace bevatron {

/// The wordings in --prompt-path, a JSON file of {group: {list: [text, ...]}}.
class PromptBook {
 public:
  /// With an empty path, there are no lists.
  explicit PromptBook(Path file);
  /// For checking data without a prompt file: every list is there, and adds no wording.
  static PromptBook wordless();

  /// One entry of the list "GROUP.LIST". A missing list is a UsageError.
  std::string draw(const std::string& list, RandomKey key) const;

 private:
  Path file_;
  std::map<std::string, std::vector<std::string>> lists_;
  bool wordless_ = false;
};

/// Uniform from 0 up to `count`.
constexpr size_t draw_index(RandomKey key, size_t count) { return key.value % count; }

}  // namespace bevatron
