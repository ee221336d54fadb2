#pragma once

#include <string_view>

#include "base/error.h"

namespace bevatron {

/// The reader of standard output has gone, as `head` does. The program ends without a message.
class OutputClosed : public Error {
 public:
  OutputClosed() : Error("standard output is closed") {}
};

/// Writes a command's result at once. Unlike a Log, it throws if that fails.
void print_result(std::string_view text);

bool standard_output_is_terminal();

/// Throws if log lines were lost, as on a full disk. A reader that left is no fault.
void check_standard_output();

}  // namespace bevatron
