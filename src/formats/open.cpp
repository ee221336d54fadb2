#include "formats/open.h"

#include <algorithm>

#include "checkpoint/folders.h"
#include "checkpoint/native/reader.h"
#include "formats/hugging_face/reader.h"
#include "formats/megatron/reader.h"

namespace bevatron {

std::unique_ptr<Checkpoint> open_checkpoint(const Path& folder, const Log& log) {
  const auto format = format_of(folder);
  if (!format) {
    fail<DamagedCheckpoint>("{} holds no native, Megatron or Hugging Face checkpoint",
                            folder.string());
  }
  if (format == CheckpointFormat::native) return open_native_checkpoint(folder);
  if (format == CheckpointFormat::hugging_face) return hugging_face::open(folder, log);
  const bool by_rank = std::ranges::any_of(list_folder(folder), [](const Path& entry) {
    return entry.filename().string().starts_with("mp_rank_");
  });
  return by_rank ? megatron::open_rank_files(folder, log) : megatron::open_distributed(folder, log);
}

std::unique_ptr<Checkpoint> open_description(const Path& folder, const Log& log) {
  return format_of(folder) == CheckpointFormat::hugging_face && !hugging_face::holds_weights(folder)
             ? hugging_face::open_without_weights(folder, log)
             : open_checkpoint(folder, log);
}

std::unique_ptr<Checkpoint> open_best_checkpoint(const Path& folder, const Log& log) {
  const std::vector<Path> candidates = find_checkpoints(folder, log);
  if (candidates.empty()) {
    fail("{} {}; name a native, Megatron or Hugging Face checkpoint folder", folder.string(),
         is_present(folder) ? "holds no checkpoint" : "does not exist");
  }
  for (size_t next = 1; next < candidates.size(); ++next) {
    try {
      return open_checkpoint(candidates[next - 1], log);
    } catch (const DamagedCheckpoint& damage) {
      log.warn("{}; trying {}", damage.what(), candidates[next].string());
    }
  }
  return open_checkpoint(candidates.back(), log);
}

}  // namespace bevatron
