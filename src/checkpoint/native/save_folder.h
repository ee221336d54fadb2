#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/folder_claim.h"
#include "checkpoint/saver.h"

namespace bevatron {

/// A run's --save folder, as one process manages it. Every change is a rename of something that is
/// already durable, so after a kill at any point find_checkpoints offers a complete checkpoint:
/// the new one, or the one that was best before.
class SaveFolder {
 public:
  SaveFolder(const SaveConfig& config, const Log& log);

  /// A new, hidden folder for the files of `iteration`.
  Path begin(int64_t iteration);
  /// Gives that folder its name, and points the tracker at it. Returns the checkpoints that are not
  /// kept, which now have hidden names and are the caller's to delete.
  std::vector<Path> commit();
  void abandon() { claim_.drop_scratch(); }

 private:
  void settle_replaced(const Path& replaced);
  void retire(const Path& checkpoint, const Path& name);
  void retire_other_run(int64_t first_iteration);
  void delete_old_checkpoints();
  void delete_passing();
  bool is_retained(int64_t iteration) const;
  void remove(const Path& checkpoint);

  FolderClaim claim_;
  int64_t keep_last_;
  std::optional<int64_t> replaces_from_;
  int64_t retain_interval_;
  std::optional<int64_t> passing_;  ///< The run's save before this one.
  Log log_;
  int64_t iteration_ = 0;
  Path scratch_;
  std::vector<Path> hidden_;
};

}  // namespace bevatron
