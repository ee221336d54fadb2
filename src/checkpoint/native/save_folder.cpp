#include "checkpoint/native/save_folder.h"

#include "checkpoint/folders.h"

namespace bevatron {

Path SaveFolder::begin(int64_t iteration) {
  iteration_ = iteration;
  scratch_ = claim_.make_scratch();
  write_durably(scratch_ / kTrackerName, std::to_string(iteration));
  Path folder = scratch_ / iteration_folder_name(iteration);
  create_folder(folder);
  return folder;
}

void SaveFolder::commit() {
  const Path home = claim_.home();
  const Path target = home / iteration_folder_name(iteration_);
  if (is_present(target)) {
    // Network file systems cannot swap two folders, so the old one stays findable under this name.
    const Path replaced = target.string() + std::string(kReplacedSuffix);
    if (is_present(replaced)) settle_replaced(replaced);
    rename_path(target, replaced);
  }
  rename_path(scratch_ / target.filename(), target);
  sync_folder(home);
  rename_path(scratch_ / kTrackerName, home / kTrackerName);
  claim_.publish();

  try {
    for (const IterationFolder& entry : list_iterations(claim_.folder())) {
      if (entry.replaced) settle_replaced(entry.path);
    }
    if (keep_last_ > 0) delete_old_checkpoints();
  } catch (const Error& error) {
    log_.warn("the checkpoint is saved, but older ones were not cleared away: {}", error.what());
  }
}

void SaveFolder::settle_replaced(const Path& replaced) {
  const Path successor = Path(replaced).replace_extension();
  if (!is_present(successor)) return rename_path(replaced, successor);
  if (format_of(replaced).value_or(CheckpointFormat::native) == CheckpointFormat::native) {
    return remove(replaced);
  }
  const Path kept = unique_name(successor.string() + ".kept-");
  rename_path(replaced, kept);
  log_.warn("{} held a checkpoint of another format, which is now {}", successor.string(),
            kept.string());
}

// Later iterations, which an earlier run left, neither count as kept nor are deleted.
void SaveFolder::delete_old_checkpoints() {
  int64_t seen = 0;
  for (const IterationFolder& entry : list_iterations(claim_.folder())) {
    if (entry.iteration > iteration_ || format_of(entry.path) != CheckpointFormat::native) continue;
    if (++seen > keep_last_) remove(entry.path);
  }
}

// It loses its name first, so that a half-deleted checkpoint is never offered.
void SaveFolder::remove(const Path& checkpoint) {
  const Path doomed = scratch_name_in(checkpoint.parent_path());
  rename_path(checkpoint, doomed);
  discard(doomed, log_);
}

}  // namespace bevatron
