#include "checkpoint/native/save_folder.h"

#include <utility>

#include "checkpoint/folders.h"

namespace bevatron {

SaveFolder::SaveFolder(const SaveConfig& config, const Log& log)
    : claim_(config.folder, log),
      keep_last_(config.keep_last),
      replaces_from_(config.replaces_from),
      retain_interval_(config.retain_interval),
      passing_(config.passing),
      log_(log) {
  if (config.expects_vacant && is_present(claim_.folder() / kTrackerName)) {
    fail("another job has saved to --save {} since this one started; give each a folder of its own",
         config.folder.string());
  }
}

Path SaveFolder::begin(int64_t iteration) {
  iteration_ = iteration;
  scratch_ = claim_.make_scratch();
  write_durably(scratch_ / kTrackerName, std::to_string(iteration));
  Path folder = scratch_ / iteration_folder_name(iteration);
  create_folder(folder);
  return folder;
}

std::vector<Path> SaveFolder::commit() {
  hidden_.clear();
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
    if (const auto first = std::exchange(replaces_from_, std::nullopt)) retire_other_run(*first);
    if (keep_last_ > 0) {
      delete_old_checkpoints();
    } else if (retain_interval_ > 0) {
      delete_passing();
    }
  } catch (const Error& error) {
    log_.warn("the checkpoint is saved, but older ones were not cleared away: {}", error.what());
  }
  return hidden_;
}

void SaveFolder::settle_replaced(const Path& replaced) {
  const Path successor = Path(replaced).replace_extension();
  if (!is_present(successor)) return rename_path(replaced, successor);
  retire(replaced, successor);
}

// Only native checkpoints are ever deleted. Any other gets a name that --load does not find.
void SaveFolder::retire(const Path& checkpoint, const Path& name) {
  if (format_of(checkpoint).value_or(CheckpointFormat::native) == CheckpointFormat::native) {
    return remove(checkpoint);
  }
  const Path kept = unique_name(name.string() + ".kept-");
  rename_path(checkpoint, kept);
  log_.warn("{} held a checkpoint of another format, which is now {}", name.string(),
            kept.string());
}

// Left in place, they would stand in for a damaged checkpoint of this run.
void SaveFolder::retire_other_run(int64_t first_iteration) {
  std::vector<IterationFolder> saved = list_iterations(claim_.folder());
  if (const Path release = claim_.folder() / kReleaseName; format_of(release)) {
    saved.push_back({release});
  }
  for (const IterationFolder& entry : saved) {
    if (entry.iteration < first_iteration || entry.iteration == iteration_) continue;
    retire(entry.path, entry.path);
  }
}

// Later iterations, which an earlier run left, neither count as kept nor are deleted.
void SaveFolder::delete_old_checkpoints() {
  int64_t seen = 0;
  for (const IterationFolder& entry : list_iterations(claim_.folder())) {
    if (entry.iteration > iteration_ || format_of(entry.path) != CheckpointFormat::native) continue;
    if (++seen > keep_last_ && !is_retained(entry.iteration)) remove(entry.path);
  }
}

bool SaveFolder::is_retained(int64_t iteration) const {
  return retain_interval_ > 0 && iteration % retain_interval_ == 0;
}

// As in Megatron, a link in its place stays.
void SaveFolder::delete_passing() {
  const std::optional<int64_t> before = std::exchange(passing_, iteration_);
  if (!before || *before >= iteration_ || is_retained(*before)) return;
  const Path checkpoint = claim_.folder() / iteration_folder_name(*before);
  std::error_code ignored;
  if (!is_symlink(checkpoint, ignored) && format_of(checkpoint) == CheckpointFormat::native)
    remove(checkpoint);
}

// It loses its name first, so that a half-deleted checkpoint is never offered.
void SaveFolder::remove(const Path& checkpoint) {
  const Path doomed = scratch_name_in(checkpoint.parent_path());
  rename_path(checkpoint, doomed);
  // What a link points at stays, so nobody may delete files through it.
  if (std::error_code ignored; is_symlink(doomed, ignored)) return discard(doomed, log_);
  hidden_.push_back(doomed);
}

}  // namespace bevatron
