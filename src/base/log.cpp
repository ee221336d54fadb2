#include "base/log.h"

#include <cstdio>
#include <string>

namespace bevatron {
namespace {

// One write per line, so that the lines of ranks that share a terminal do not interleave.
Log::Sink line_writer(std::FILE* stream, std::string_view prefix) {
  return [stream, prefix](std::string_view line) {
    const std::string text = fmt::format("{}{}\n", prefix, line);
    std::fwrite(text.data(), 1, text.size(), stream);
    std::fflush(stream);
  };
}

}  // namespace

Log Log::console() { return {line_writer(stdout, ""), line_writer(stderr, "warning: ")}; }

Log Log::diagnostics() { return {line_writer(stderr, ""), line_writer(stderr, "warning: ")}; }

}  // namespace bevatron
