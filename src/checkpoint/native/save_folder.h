#pragma once

#include <cstdint>

#include "checkpoint/folder_claim.h"

namespace bevatron {

/// A run's --save folder, as one process manages it. Every change is a rename of something that is
/// already durable, so after a kill at any point find_checkpoints offers a complete checkpoint:
/// the new one, or the one that was best before.
class SaveFolder {
 public:
  SaveFolder(const Path& folder, int64_t keep_last, const Log& log)
      : claim_(folder, log), keep_last_(keep_last), log_(log) {}

  /// A new, hidden folder for the files of `iteration`.
  Path begin(int64_t iteration);
  /// Gives that folder its name, points the tracker at it, and then deletes what is not kept.
  void commit();
  void abandon() { claim_.drop_scratch(); }

 private:
  void settle_replaced(const Path& replaced);
  void delete_old_checkpoints();
  void remove(const Path& checkpoint);

  FolderClaim claim_;
  int64_t keep_last_;
  Log log_;
  int64_t iteration_ = 0;
  Path scratch_;
};

}  // namespace bevatron
