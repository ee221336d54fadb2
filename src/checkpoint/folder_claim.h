#pragma once

#include <optional>

#include "base/log.h"
#include "checkpoint/file_lock.h"

namespace bevatron {

/// A new name in `folder` for something that the next FolderClaim::make_scratch may delete.
Path scratch_name_in(const Path& folder);

/// Whether `entry` is a lock or scratch folder of ours.
bool is_claim_entry(const Path& entry);

/// The sole right to write checkpoints to a folder, which need not exist yet.
///
/// Launch scripts take the folder's existence to mean "resume". So until there is something to
/// show, an absent folder has a hidden twin beside it that holds the lock and the work, and
/// publish() renames the twin, lock and all. A folder that exists is used in place, since it may
/// be a mount point or have a parent that cannot be written.
class FolderClaim {
 public:
  /// Refuses if another process holds the folder, or if it could not be written.
  FolderClaim(const Path& folder, Log log);
  FolderClaim(const FolderClaim&) = delete;
  FolderClaim& operator=(const FolderClaim&) = delete;
  ~FolderClaim();

  /// Absolute, with links followed.
  const Path& folder() const { return folder_; }

  /// A new hidden folder from which entries can be renamed into home(). It takes the place of the
  /// one before it, and of any that a killed process left.
  Path make_scratch();
  void drop_scratch();

  /// Where finished entries go: the folder, or its twin while it does not exist.
  const Path& home();
  /// Makes the entries of home() durable under the folder's own name.
  void publish();

 private:
  bool try_claim();
  void drop_twin();

  Path folder_;
  Path twin_;
  Log log_;
  std::optional<FileLock> lock_;
  std::optional<FileLock> twin_lock_;
  Path scratch_;
};

}  // namespace bevatron
