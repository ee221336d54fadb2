#pragma once

#include "config/findings.h"

namespace bevatron {

/// A single file that a command writes beside its main work.
struct OutputFile {
  std::string_view flag;
  Path path;
  std::string_view kind;    ///< For messages: "a trace".
  std::string_view marker;  ///< Found near the start of every file of that kind.
};

/// A problem unless the file is new or of its own kind, or --overwrite allows it to be replaced.
/// Nothing allows that for a file that the command also names otherwise.
void check_replaced_file(const OutputFile& output, const Flags& flags, Findings& findings);

/// The same for a file that is appended to, which --overwrite does not change.
void check_appended_file(const OutputFile& output, Findings& findings);

}  // namespace bevatron
