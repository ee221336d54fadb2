#include "checkpoint/folder_claim.h"

#include <chrono>
#include <thread>
#include <utility>

#include "checkpoint/folders.h"

namespace bevatron {
namespace {

constexpr std::string_view kLockName = ".bevatron-lock";
constexpr std::string_view kScratchPrefix = ".bevatron-scratch-";

/// A job that was just killed may take a moment to let go.
template <class Attempt>
void insist(const Attempt& attempt) {
  for (int tries = 0; tries < 40; ++tries) {
    if (attempt()) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  fail("another job is saving there; stop that job, or give this one a folder of its own");
}

}  // namespace

Path scratch_name_in(const Path& folder) { return folder / unique_name(kScratchPrefix); }

bool is_claim_entry(const Path& entry) {
  return entry.filename() == kLockName || entry.filename().string().starts_with(kScratchPrefix);
}

FolderClaim::FolderClaim(const Path& folder, Log log)
    : folder_(resolve_folder(folder)),
      twin_(folder_.parent_path() / fmt::format(".{}.unsaved", folder_.filename().string())),
      log_(std::move(log)) {
  if (is_present(folder_) && !std::filesystem::is_directory(folder_)) {
    fail("--save {} is a file; name a folder", folder.string());
  }
  try {
    insist([&] { return try_claim(); });
  } catch (const Error& error) {
    fail("--save {} cannot be used: {}", folder.string(), error.what());
  }
  if (!(lock_ ? lock_ : twin_lock_)->enforced()) {
    log_.warn("the file system of {} has no locks, so a second job saving there would go unnoticed",
              folder.string());
  }
}

FolderClaim::~FolderClaim() {
  drop_scratch();
  drop_twin();
}

bool FolderClaim::try_claim() {
  // The twin counts even if the folder exists, which may have been made after a job claimed it.
  if (!is_present(folder_)) create_folder(twin_);
  if (is_present(twin_)) {
    twin_lock_ = FileLock::try_acquire(twin_ / kLockName);
    if (!twin_lock_) return false;
    for (const Path& litter : list_folder(twin_)) {
      if (litter.filename() != kLockName) discard(litter, log_);
    }
  }
  if (!is_present(folder_)) return twin_lock_.has_value();
  lock_ = FileLock::try_acquire(folder_ / kLockName);
  drop_twin();
  return lock_.has_value();
}

void FolderClaim::drop_twin() {
  if (!twin_lock_) return;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(twin_, ignored)) {
    if (entry.path().filename() != kLockName) discard(entry.path(), log_);
  }
  twin_lock_.reset();
  std::filesystem::remove(twin_, ignored);  // Fails, rightly, if another job has moved in.
}

const Path& FolderClaim::home() {
  if (!lock_ && is_present(folder_)) {
    insist([&] { return (lock_ = FileLock::try_acquire(folder_ / kLockName)).has_value(); });
  }
  return lock_ ? folder_ : twin_;
}

Path FolderClaim::make_scratch() {
  drop_scratch();
  create_folder(home());
  for (const Path& entry : list_folder(home())) {
    if (entry.filename().string().starts_with(kScratchPrefix)) discard(entry, log_);
  }
  scratch_ = scratch_name_in(home());
  create_folder(scratch_);
  return scratch_;
}

void FolderClaim::drop_scratch() {
  if (!scratch_.empty()) discard(std::exchange(scratch_, {}), log_);
}

void FolderClaim::publish() {
  sync_folder(lock_ ? folder_ : twin_);
  drop_scratch();
  if (lock_) return drop_twin();
  rename_path(twin_, folder_);
  lock_ = std::exchange(twin_lock_, std::nullopt);
  lock_->moved_to(folder_ / kLockName);
  sync_folder(folder_.parent_path());
}

}  // namespace bevatron
