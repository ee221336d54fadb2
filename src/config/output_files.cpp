#include "config/output_files.h"

#include <algorithm>

#include "checkpoint/folders.h"
#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

/// Also true of a file that ends before its marker does.
bool is_of_its_kind(const OutputFile& output) {
  constexpr int64_t kStartBytes = 512;
  const std::string start = read_start(output.path, kStartBytes);
  return start.find(output.marker) != start.npos || output.marker.starts_with(start);
}

/// The other flag or operand that names the file, its data set, or with `folders` a folder above
/// it.
std::string other_use(const OutputFile& output, const Flags& flags, bool folders) {
  const auto names_it = [&](const std::string& word) {
    if (word.empty()) return false;
    if (!folders) return lies_in(output.path, word) && lies_in(word, output.path);
    return lies_in(output.path, word) || lies_in(output.path, word + ".bin") ||
           lies_in(output.path, word + ".idx");
  };
  for (const Flags::Given& given : flags.given()) {
    if (given.spec->type.kind != ValueKind::path || given.spec->name == output.flag) continue;
    if (std::ranges::any_of(given.values, names_it)) return given.spelling;
  }
  return std::ranges::any_of(flags.operands(), names_it) ? "the command's input" : "";
}

}  // namespace

void check_replaced_file(const OutputFile& output, const Flags& flags, Findings& findings) {
  if (output.path.empty()) return;
  const std::string named = fmt::format("{} {}", output.flag, output.path.string());
  const bool present = is_present(output.path);
  if (present && !std::filesystem::is_regular_file(output.path)) {
    return findings.problem("{} is not a plain file; name another", named);
  }
  const bool foreign = present && !is_of_its_kind(output);
  if (const std::string use = other_use(output, flags, foreign); !use.empty()) {
    findings.problem("{} belongs to {}; name another file", named, use);
  } else if (foreign && !flags.has("--overwrite")) {
    findings.problem("{} exists and is not {}; name another file, or add --overwrite", named,
                     output.kind);
  }
}

void check_appended_file(const OutputFile& output, Findings& findings) {
  std::error_code ignored;
  const bool is_stream =
      output.path.string().starts_with("/dev/std") || output.path.string().starts_with("/dev/fd/");
  if (is_stream || !is_regular_file(output.path, ignored) || is_of_its_kind(output)) return;
  findings.problem("{} {} exists and is not {}; name another file", output.flag,
                   output.path.string(), output.kind);
}

}  // namespace bevatron
