#pragma once

// From the flags that a script passes to those that the trainer gets. The work is on words, not on
// parsed Flags, since a flag that is unknown or lacks its value must still be removable.

#include <initializer_list>
#include <string_view>

#include "base/log.h"
#include "launch/run_options.h"

namespace bevatron {

/// A flag and the words up to the next one.
struct FlagWords {
  std::string spelling;  ///< Empty for words that come before any flag.
  Words values;

  /// Whether `name` is this flag, under any of its spellings.
  bool is(std::string_view name) const;
  void append_to(Words& words) const;
};

std::vector<FlagWords> group_flags(std::span<const std::string> words);

Words without_flags(const Words& words, std::initializer_list<std::string_view> names);

/// Applies --unset and --set. The latter's flags come last, behind --overrides. Also mends what
/// the shell has done to the words: returns from CRLF files, and paths split at their spaces.
Words edit_flags(Words words, const RunOptions& options, const Log& log);

}  // namespace bevatron
