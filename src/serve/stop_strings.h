#pragma once

#include <span>
#include <string>
#include <string_view>

namespace bevatron::serve {

/// The length of the longest end of `text` with which `word` begins.
size_t unfinished_size(std::string_view text, std::string_view word);

/// Passes a text on in pieces, up to the first of some strings.
class StopStrings {
 public:
  /// `stops` must outlive this.
  explicit StopStrings(std::span<const std::string> stops) : stops_(stops) {}

  /// Gives what can no longer become part of a stop string.
  std::string add(std::string_view piece);
  /// What is still held back, at the end of the text.
  std::string finish() { return std::move(held_); }
  bool found() const { return found_; }

 private:
  std::span<const std::string> stops_;
  std::string held_;
  bool found_ = false;
};

}  // namespace bevatron::serve
