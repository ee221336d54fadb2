#include "launch/undo.h"

#include <ranges>
#include <set>

#include "config/flags/words.h"

namespace bevatron {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxUndoListBytes = 64 << 20;

/// It writes into the file that is there, which a running job may have open as its log.
void put_back(const Path& copy, const Path& file, const Log& log) {
  std::error_code error;
  const auto time = fs::last_write_time(copy);
  if (fs::last_write_time(file, error) == time && fs::file_size(file, error) == fs::file_size(copy))
    return;
  fs::copy_file(copy, file, fs::copy_options::overwrite_existing, error);
  if (error) {
    log.warn("the script has changed {}, which cannot be put back: {}", file.string(),
             error.message());
  }
  fs::last_write_time(file, time, error);
}

}  // namespace

void undo_changes(const Session& session, const Log& log) {
  const Path kept = session.folder() / "undo" / "kept";
  const Path list = session.folder() / "undo" / "made";
  std::error_code ignored;
  std::set<Path> made;  // A folder sorts before what it holds.
  if (fs::exists(list, ignored)) {
    const std::string paths = read_file(list, kMaxUndoListBytes);
    for (const std::string_view path : split_words(paths, std::string_view("\0", 1)))
      made.insert(Path(path).lexically_normal());
  }
  for (const auto& entry : fs::recursive_directory_iterator(kept, ignored)) {
    const Path file = "/" / entry.path().lexically_relative(kept);
    const bool is_unfinished = file.extension() == ".bevatron-part";
    if (entry.is_regular_file() && !is_unfinished && !made.contains(file))
      put_back(entry.path(), file, log);
  }
  for (const Path& path : made | std::views::reverse) fs::remove(path, ignored);
}

}  // namespace bevatron
