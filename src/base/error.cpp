#include "base/error.h"

#include <string_view>
#include <system_error>

namespace bevatron {

void fail_invariant(const char* what, const std::source_location& where) {
  const std::string_view file = where.file_name();
  fail("internal error at {}:{}: {}. This is a bug in bevatron; please report it",
       file.substr(file.rfind('/') + 1), where.line(), what);
}

std::string system_message(int code) { return std::generic_category().message(code); }

}  // namespace bevatron
