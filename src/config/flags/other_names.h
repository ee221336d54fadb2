#pragma once

#include <span>
#include <string_view>

namespace bevatron {

/// What transformers' TrainingArguments, trl and peft call one of our flags. These names are only
/// ever suggested from: their values and defaults are not ours.
struct OtherNames {
  std::string_view names;   ///< Separated by spaces, and with dashes.
  std::string_view ours;    ///< A flag, perhaps with more words; empty if there is none.
  std::string_view remark;  ///< A sentence; or without a flag of ours, a clause that says why.
};

/// A name has several entries if commands differ in its flag.
std::span<const OtherNames> other_names();

}  // namespace bevatron
