#include "base/standard_output.h"

#include <unistd.h>

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

namespace bevatron {

void print_result(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) {
    return;
  }
  if (errno == EPIPE) throw OutputClosed();
  fail("cannot write to standard output: {}", system_message(errno));
}

bool standard_output_is_terminal() { return ::isatty(STDOUT_FILENO) != 0; }

void check_standard_output() {
  if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return;
  struct stat status{};
  if (fstat(STDOUT_FILENO, &status) == 0 && S_ISFIFO(status.st_mode)) return;
  fail("the command is done, but some of its standard output could not be written");
}

}  // namespace bevatron
