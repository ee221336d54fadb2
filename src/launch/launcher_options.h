#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "launch/run_options.h"

namespace bevatron {

/// Enough of another program's syntax to tell where its options end. Lists are separated by
/// spaces, and hold names without their leading dashes.
struct OptionSyntax {
  std::string_view program;
  std::string_view without_value;
  std::string_view with_value;
  std::string_view with_two_values;
  int otherwise = 1;  ///< The values of a long option that no list names.
  /// Whether "-n4" is "-n 4". If not, one dash is as good as two.
  bool has_short_options = true;
  /// Whether a Python file follows the options, so that such a name is no option's value.
  bool runs_python_file = false;
};

/// The options at the start of a launcher's command line.
class LauncherOptions {
 public:
  LauncherOptions(const OptionSyntax& syntax, std::span<const std::string> words);

  /// How many words they take; the launched command follows.
  size_t length() const { return length_; }

  // `names` are one option's, as in OptionSyntax. The last repeat counts.
  bool has(std::string_view names) const { return !all(names).empty(); }
  std::optional<std::string> text(std::string_view names) const;
  /// A UsageError unless it is a whole number of at least `lowest`. Of "MIN:MAX", the larger.
  std::optional<int> number(std::string_view names, int lowest = 1) const;
  /// From now on, number() takes a bad value for an absent one.
  void forgive_numbers() { forgives_ = true; }
  /// The value of each repeat.
  Words all(std::string_view names) const;

 private:
  struct Option {
    std::string name;
    std::string value;
  };

  std::string_view program_;
  std::vector<Option> options_;
  size_t length_ = 0;
  bool forgives_ = false;
};

}  // namespace bevatron
