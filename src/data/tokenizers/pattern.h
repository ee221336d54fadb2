#pragma once

#include <memory>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace bevatron {

/// What becomes of a pattern's matches, as in the Split of Hugging Face.
struct Cut {
  enum class Matches { isolated, removed, with_previous, with_next, contiguous };
  Matches matches = Matches::isolated;
  bool invert = false;  ///< The stretches between them count as the matches.

  bool operator==(const Cut&) const = default;
};

/// A compiled regular expression that cuts text into words. Thread-safe.
class Pattern {
 public:
  explicit Pattern(std::string_view expression, Cut cut = {});

  /// Appends the matches and the stretches between them, joined or left out as the Cut says. `text`
  /// need not be valid UTF-8.
  void split(std::string_view text, std::vector<std::string_view>& pieces) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
  Cut cut_;
};

}  // namespace bevatron
