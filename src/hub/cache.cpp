#include "hub/cache.h"

#include <unistd.h>

#include <chrono>
#include <fstream>
#include <thread>

#include "base/numbers.h"
#include "checkpoint/file_lock.h"
#include "checkpoint/folders.h"

namespace bevatron::hub {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::milliseconds kLockPause{50};
constexpr int kPausesUntilSaid = 100;

std::string folder_name_of(std::string repository) {
  if (const size_t slash = repository.find('/'); slash != repository.npos) {
    repository.replace(slash, 1, "--");
  }
  return "models--" + repository;
}

/// -1 if there is no such file.
int64_t size_of(const Path& file) {
  std::error_code error;
  const auto size = static_cast<int64_t>(fs::file_size(file, error));
  return error ? -1 : size;
}

FileLock wait_for_lock(const Path& path, const std::string& subject, const Log& log) {
  for (int pauses = 0;; ++pauses) {
    create_folder(path.parent_path());
    if (auto lock = FileLock::try_acquire(path)) return std::move(*lock);
    if (pauses == kPausesUntilSaid) log.info("{}: waiting for another process's download", subject);
    std::this_thread::sleep_for(kLockPause);
  }
}

void check_room(const Path& folder, const RemoteFile& file, int64_t bytes) {
  std::error_code error;
  const fs::space_info space = fs::space(folder, error);
  if (error || space.capacity == 0 || std::cmp_greater_equal(space.available, bytes)) return;
  fail("{} needs {}, but {} has room for {}; free some, or set HF_HUB_CACHE to another disk",
       file.path, format_bytes(static_cast<double>(bytes)), folder.string(),
       format_bytes(static_cast<double>(space.available)));
}

}  // namespace

Cache::Cache(const Settings& settings, const std::string& repository)
    : folder_(settings.cache / folder_name_of(repository)),
      locks_(settings.cache / ".locks" / folder_.filename()),
      links_files_(settings.links_files) {}

std::optional<Listing> Cache::list(const std::string& revision) const {
  Listing listing{revision};
  if (!is_commit(revision)) std::ifstream(folder_ / "refs" / revision) >> listing.commit;
  const Path folder = snapshot(listing.commit);
  if (!is_commit(listing.commit) || !is_present(folder)) return std::nullopt;
  for (const Path& entry : fs::recursive_directory_iterator(folder)) {
    if (size_of(entry) >= 0) listing.files.insert(entry.lexically_relative(folder));
  }
  return listing;
}

void Cache::add_blob(const RemoteFile& file, const std::function<void(const Path&)>& complete,
                     const Log& log) const {
  const Path blob = blob_of(file);
  if (size_of(blob) == file.size) return;
  const FileLock lock = wait_for_lock(locks_ / (file.etag + ".lock"), file.path, log);
  if (size_of(blob) == file.size) return;
  create_folder(blob.parent_path());
  // Without locks, no two processes may write to one file.
  const Path partial = blob.string() + (lock.enforced() ? "" : unique_name(".")) + ".incomplete";
  check_room(blob.parent_path(), file, file.size - std::max<int64_t>(size_of(partial), 0));
  complete(partial);
  rename_path(partial, blob);
}

void Cache::add_to_snapshot(const std::string& commit, const RemoteFile& file) const {
  const Path place = snapshot(commit) / file.path;
  const Path blob = blob_of(file);
  create_folder(place.parent_path());
  const Path draft = blob.string() + unique_name(".") + ".incomplete";
  std::error_code error;
  if (links_files_) fs::create_symlink(blob.lexically_relative(place.parent_path()), draft, error);
  if (!links_files_ || error) fs::create_hard_link(fs::canonical(blob), draft, error);
  if (error) fs::copy_file(blob, draft);
  rename_path(draft, place);
}

void Cache::note_revision(const std::string& revision, const std::string& commit) const {
  if (revision == commit) return;
  const Path file = folder_ / "refs" / revision;
  std::error_code ignored;
  fs::create_directories(file.parent_path(), ignored);
  std::string known;
  std::ifstream(file) >> known;
  if (known != commit && ::access(file.parent_path().c_str(), W_OK) == 0) {
    write_file_atomically(file, commit);
  }
}

void Cache::note_absent(const std::string& commit, std::string_view path) const {
  const Path file = folder_ / ".no_exist" / commit / path;
  std::error_code ignored;
  fs::create_directories(file.parent_path(), ignored);
  const std::ofstream created(file, std::ios::app);
}

}  // namespace bevatron::hub
