#include "data/multimodal/dialogue_sets.h"

#include <algorithm>

#include "base/error.h"

namespace bevatron {

DialogueSets::DialogueSets(std::vector<DatasetEntry> entries, PromptBook prompts)
    : prompts_(std::move(prompts)) {
  for (DatasetEntry& entry : entries) {
    starts_.push_back(starts_.back() + sets_.emplace_back(std::move(entry)).size());
  }
}

BlendPick DialogueSets::in_file_order(int64_t number) const {
  const size_t source = std::ranges::upper_bound(starts_, number) - starts_.begin() - 1;
  return {source, number - starts_[source]};
}

std::optional<SampleFault> DialogueSets::read(
    const BlendPick& pick, RandomKey random,
    const std::function<void(const Dialogue&)>& use) const {
  const WebDataset& set = sets_[pick.source];
  const StoredSample stored = set.read(pick.record);
  std::string key = fmt::format("{} at byte {}", stored.shard, stored.offset);
  try {
    const TarSample sample = read_tar_sample(stored.bytes);
    key = fmt::format("{}/{}", stored.shard, sample.name);
    use(make_dialogue(set.entry(), key, sample, prompts_, random));
    return std::nullopt;
  } catch (const UsageError& error) {
    fail<UsageError>("{}: {}", (set.entry().folder / key).string(), error.what());
  } catch (const Error& error) {
    return SampleFault{(set.entry().folder / key).string(), error.what()};
  }
}

}  // namespace bevatron
