#pragma once

#include <memory>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace bevatron {

/// A compiled regular expression that cuts text into words. Thread-safe.
class Pattern {
 public:
  explicit Pattern(std::string_view expression);

  /// Appends the matches and the stretches between them, which together are all of `text`. It need
  /// not be valid UTF-8.
  void split(std::string_view text, std::vector<std::string_view>& pieces) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace bevatron
