#include "launch/undo.h"

#include "base/error.h"

namespace bevatron {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxKeptBytes = 1 << 29;  // A file may grow while undo.bash copies it.

void restore_file(const Path& copy, const Path& file, const Log& log) {
  if (!fs::is_regular_file(file)) return;  // The script went on to move or remove it.
  const std::string old = read_file(copy, kMaxKeptBytes);
  const std::string now = read_start(file, std::ssize(old));
  if (now == old) return;
  if (now.empty()) {
    // Into the file that is there, which a running job may have open as its log.
    File::open_for_appending(file).write(old);
    std::error_code ignored;
    return fs::last_write_time(file, fs::last_write_time(copy), ignored);
  }
  Path beside = file.string() + ".before-plan";
  for (int number = 2; fs::exists(fs::symlink_status(beside)); ++number)
    beside = fmt::format("{}.before-plan-{}", file.string(), number);
  fs::copy_file(copy, beside);
  log.warn("the script has overwritten {}; what it held is in {}", file.string(), beside.string());
}

}  // namespace

void restore_emptied_files(const Session& session, const Log& log) {
  const Path kept = session.folder() / "undo" / "kept";
  std::error_code ignored;
  for (const auto& entry : fs::recursive_directory_iterator(kept, ignored)) {
    if (!entry.is_regular_file()) continue;
    const Path file = "/" / entry.path().lexically_relative(kept);
    try {
      restore_file(entry.path(), file, log);
    } catch (const std::exception& error) {
      log.warn("the script has overwritten {}, which cannot be put back: {}", file.string(),
               error.what());
    }
  }
}

}  // namespace bevatron
