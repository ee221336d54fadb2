#include "data/energon/web_dataset.h"

#include <algorithm>

#include "base/error.h"
#include "base/numbers.h"
#include "data/energon/tar.h"

namespace bevatron {

WebDataset::WebDataset(DatasetEntry entry)
    : entry_(std::move(entry)), shards_(entry_.shards.size()) {
  for (size_t index = 0; index < shards_.size(); ++index) {
    const ShardEntry& listed = entry_.shards[index];
    const Path tar = entry_.folder / listed.name;
    if (std::error_code ignored; !std::filesystem::exists(tar, ignored)) {
      fail("{} does not exist; restore it, or list it under `exclude` in split.yaml", tar.string());
    }
    Shard& shard = shards_[index];
    if (!listed.excluded.empty()) shard.offsets = load_index(listed, shard.excluded);
    starts_.push_back(starts_.back() + listed.samples - std::ssize(shard.excluded));
  }
  if (size() == 0) fail("{} has no samples in this split", entry_.folder.string());
}

std::vector<uint64_t> WebDataset::scan(const ShardEntry& shard,
                                       std::vector<int64_t>& excluded) const {
  const Path path = entry_.folder / shard.name;
  const MappedFile tar(path);
  int64_t place = 0;
  try {
    return index_tar(tar.bytes(), [&](const std::string& name) {
      if (shard.excluded.contains(name)) excluded.push_back(place);
      ++place;
    });
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

std::vector<uint64_t> WebDataset::load_index(const ShardEntry& shard,
                                             std::vector<int64_t>& excluded) const {
  const Path tar = entry_.folder / shard.name;
  std::vector<uint64_t> offsets;
  std::error_code ignored;
  if (shard.excluded.empty() && std::filesystem::exists(tar_index_path(tar), ignored)) {
    const File index = File::open_for_reading(tar_index_path(tar));
    offsets.resize(index.size() / sizeof(uint64_t));
    index.read_at(0, std::as_writable_bytes(std::span(offsets)));
  } else {
    offsets = scan(shard, excluded);
  }
  constexpr std::string_view kAdvice = "restore it, or prepare the data set again";
  if (std::ssize(offsets) != shard.samples + 1) {
    fail("{} or its .idx holds {} samples, but shard_counts says {}; {}", tar.string(),
         std::max<int64_t>(std::ssize(offsets) - 1, 0), shard.samples, kAdvice);
  }
  if (!std::ranges::is_sorted(offsets) ||
      offsets.back() > static_cast<uint64_t>(File::open_for_reading(tar).size())) {
    fail("{} is cut short, or its .idx is of another file; {}", tar.string(), kAdvice);
  }
  return offsets;
}

StoredSample WebDataset::read(int64_t number) const {
  const size_t index = std::ranges::upper_bound(starts_, number) - starts_.begin() - 1;
  const ShardEntry& listed = entry_.shards[index];
  Shard& shard = shards_[index];
  if (const std::scoped_lock lock(shard.loading); shard.offsets.empty()) {
    shard.offsets = load_index(listed, shard.excluded);
  }
  int64_t place = number - starts_[index];
  for (const int64_t excluded : shard.excluded) place += excluded <= place ? 1 : 0;

  const File tar = File::open_for_reading(entry_.folder / listed.name);
  const uint64_t offset = shard.offsets[place];
  const uint64_t size = shard.offsets[place + 1] - offset;
  if (size > kMaxTarSampleBytes) {
    fail("{}: the sample at byte {} is past the limit of {}; list it under `exclude` in split.yaml",
         tar.path().string(), offset, format_bytes(kMaxTarSampleBytes));
  }
  StoredSample sample{listed.name, offset, std::vector<std::byte>(size)};
  tar.read_at(static_cast<int64_t>(offset), sample.bytes);
  return sample;
}

}  // namespace bevatron
