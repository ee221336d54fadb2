#include "formats/open.h"

#include <algorithm>

#include "checkpoint/folders.h"
#include "checkpoint/native/reader.h"
#include "formats/adapters/peft.h"
#include "formats/adapters/with_base.h"
#include "formats/hugging_face/reader.h"
#include "formats/megatron/reader.h"

namespace bevatron {
namespace {

std::unique_ptr<Checkpoint> open_alone(const Path& folder, const Log& log) {
  const auto format = format_of(folder);
  if (!format) {
    fail<DamagedCheckpoint>("{} holds no native, Megatron or Hugging Face checkpoint",
                            folder.string());
  }
  if (format == CheckpointFormat::peft) {
    fail(
        "{} is an adapter, and a whole model is needed here; merge it with `bevatron convert --to "
        "native`",
        folder.string());
  }
  if (format == CheckpointFormat::native) return open_native_checkpoint(folder);
  if (format == CheckpointFormat::hugging_face) return hugging_face::open(folder, log);
  const bool by_rank = std::ranges::any_of(list_folder(folder), [](const Path& entry) {
    return entry.filename().string().starts_with("mp_rank_");
  });
  return by_rank ? megatron::open_rank_files(folder, log) : megatron::open_distributed(folder, log);
}

std::unique_ptr<Checkpoint> describe_alone(const Path& folder, const Log& log) {
  return format_of(folder) == CheckpointFormat::hugging_face && !hugging_face::holds_weights(folder)
             ? hugging_face::open_without_weights(folder, log)
             : open_alone(folder, log);
}

/// Of several checkpoints at `place`, the one that has the recorded fingerprint, or else the best.
std::unique_ptr<Checkpoint> open_base(const Path& adapter, const BaseModel& recorded,
                                      BaseModel& place, bool with_weights, const Log& log) {
  std::vector<Path> candidates = find_checkpoints(place.folder, log);
  if (candidates.empty()) {
    fail("{} is an adapter, and its base `{}` {}. Say where that model is with --lora-base DIR",
         adapter.string(), place.folder,
         is_present(place.folder) ? "holds no checkpoint" : "is not there");
  }
  candidates.push_back(candidates.front());
  std::unique_ptr<Checkpoint> base;
  for (const Path& folder : candidates) {
    try {
      base = with_weights ? open_alone(folder, log) : describe_alone(folder, log);
    } catch (const DamagedCheckpoint& damage) {  // An older adapter is no way around that.
      fail("{}. Restore that base of {}, or name a copy with --lora-base", damage.what(),
           adapter.string());
    }
    if (base->info().model.adapter) {
      fail(
          "{} cannot be the base of {}, since it is an adapter itself; merge it with `bevatron "
          "convert --to native`",
          folder.string(), adapter.string());
    }
    place.folder = resolve_folder(folder);
    place.fingerprint = with_weights ? base->fingerprint() : recorded.fingerprint;
    if (recorded.fingerprint == 0 || place.fingerprint == recorded.fingerprint) break;
  }
  return base;
}

std::unique_ptr<Checkpoint> open_with_any_base(const Path& folder, const Log& log,
                                               const BaseFinder& find_base, bool with_weights) {
  std::unique_ptr<Checkpoint> own;
  if (format_of(folder) != CheckpointFormat::peft) {
    own = with_weights ? open_alone(folder, log) : describe_alone(folder, log);
    if (!own->info().model.adapter) return own;
  }
  const BaseModel recorded = own ? own->info().model.adapter.value().base : peft::read_base(folder);
  BaseModel place = find_base(recorded);
  std::unique_ptr<Checkpoint> base = open_base(folder, recorded, place, with_weights, log);
  if (recorded.fingerprint != 0 && place.fingerprint != recorded.fingerprint) {
    const std::string text =
        fmt::format("the adapter in {} was trained on other weights than {} holds", folder.string(),
                    place.folder);
    if (own) {
      fail("{}. Name its base, which was in {}, with --lora-base DIR", text, recorded.folder);
    }
    log.warn("{}", text);  // peft's folders are often put on a model's relatives.
  }
  if (!own) own = peft::open(folder, base->info());
  return with_base(std::move(own), std::move(base), place);
}

}  // namespace

BaseModel where_it_was(const BaseModel& recorded) {
  // peft has one field for both, which is a path if there is something at it.
  const bool is_path = recorded.hub_name.starts_with(recorded.folder + "@");
  return {recorded.folder, is_path ? "" : recorded.hub_name};
}

std::unique_ptr<Checkpoint> open_checkpoint(const Path& folder, const Log& log,
                                            const BaseFinder& find_base) {
  return open_with_any_base(folder, log, find_base, true);
}

std::unique_ptr<Checkpoint> open_description(const Path& folder, const Log& log,
                                             const BaseFinder& find_base) {
  return open_with_any_base(folder, log, find_base, false);
}

std::unique_ptr<Checkpoint> open_best_checkpoint(const Path& folder, const Log& log) {
  const std::vector<Path> candidates = find_checkpoints(folder, log);
  if (candidates.empty()) {
    fail("{} {}; name a native, Megatron or Hugging Face checkpoint folder", folder.string(),
         is_present(folder) ? "holds no checkpoint" : "does not exist");
  }
  for (size_t next = 1; next < candidates.size(); ++next) {
    try {
      return open_alone(candidates[next - 1], log);
    } catch (const DamagedCheckpoint& damage) {
      log.warn("{}; trying {}", damage.what(), candidates[next].string());
    }
  }
  return open_alone(candidates.back(), log);
}

}  // namespace bevatron
