#include "data/energon/web_dataset.h"

#include <sys/stat.h>

#include <algorithm>

#include "base/error.h"
#include "base/numbers.h"
#include "data/energon/tar.h"

namespace bevatron {
namespace {

/// The index of `path`. The places of the samples that `shard` excludes are added to `excluded`.
std::vector<uint64_t> scan_tar(const Path& path, const ShardEntry& shard,
                               std::vector<int64_t>& excluded) {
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

}  // namespace

WebDataset::WebDataset(DatasetEntry entry)
    : entry_(std::move(entry)), shards_(entry_.shards.size()) {
  for (size_t index = 0; index < shards_.size(); ++index) {
    const ShardEntry& listed = entry_.shards[index];
    const Path tar = entry_.folder / listed.name;
    Shard& shard = shards_[index];
    shard.tar = stamp_of(tar);
    if (!shard.tar) {
      fail("{} does not exist; restore it, or list it under `exclude` in split.yaml", tar.string());
    }
    if (listed.excluded.empty()) {
      shard.index = stamp_of(tar_index_path(tar));
    } else {
      load_index(listed, shard);
    }
    starts_.push_back(starts_.back() + listed.samples - std::ssize(shard.excluded));
  }
  if (size() == 0) fail("{} has no samples in this split", entry_.folder.string());
}

std::optional<WebDataset::Stamp> WebDataset::stamp_of(const Path& file) {
  struct stat status{};
  if (::stat(file.c_str(), &status) != 0) return std::nullopt;
  return Stamp{status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

void WebDataset::read_unchanged(const Path& file, const Stamp& stamp,
                                const std::function<void()>& read) {
  const auto check = [&] {
    const std::optional<Stamp> now = stamp_of(file);
    if (now == stamp) return;
    fail("{} was {} while in use; restore it, or run the command again to read what is there now",
         file.string(), now ? "changed" : "removed");
  };
  try {
    read();
  } catch (const Error&) {
    check();
    throw;
  }
  check();
}

void WebDataset::load_index(const ShardEntry& listed, Shard& shard) const {
  const Path tar = entry_.folder / listed.name;
  std::vector<uint64_t> offsets;
  if (shard.index) {
    read_unchanged(tar_index_path(tar), *shard.index, [&] {
      const File index = File::open_for_reading(tar_index_path(tar));
      offsets.resize(index.size() / sizeof(uint64_t));
      index.read_at(0, std::as_writable_bytes(std::span(offsets)));
    });
  } else {
    read_unchanged(tar, *shard.tar, [&] { offsets = scan_tar(tar, listed, shard.excluded); });
  }
  constexpr std::string_view kAdvice = "restore it, or prepare the data set again";
  if (std::ssize(offsets) != listed.samples + 1) {
    fail("{} or its .idx holds {} samples, but shard_counts says {}; {}", tar.string(),
         std::max<int64_t>(std::ssize(offsets) - 1, 0), listed.samples, kAdvice);
  }
  if (!std::ranges::is_sorted(offsets) || offsets.back() > static_cast<uint64_t>(shard.tar->size)) {
    fail("{} is cut short, or its .idx is of another file; {}", tar.string(), kAdvice);
  }
  shard.offsets = std::move(offsets);
}

StoredSample WebDataset::read(int64_t number) const {
  const size_t index = std::ranges::upper_bound(starts_, number) - starts_.begin() - 1;
  const ShardEntry& listed = entry_.shards[index];
  Shard& shard = shards_[index];
  if (const std::scoped_lock lock(shard.loading); shard.offsets.empty()) {
    load_index(listed, shard);
  }
  int64_t place = number - starts_[index];
  for (const int64_t excluded : shard.excluded) place += excluded <= place ? 1 : 0;

  const Path tar = entry_.folder / listed.name;
  const uint64_t offset = shard.offsets[place];
  const uint64_t size = shard.offsets[place + 1] - offset;
  if (size > kMaxTarSampleBytes) {
    fail("{}: the sample at byte {} is past the limit of {}; list it under `exclude` in split.yaml",
         tar.string(), offset, format_bytes(kMaxTarSampleBytes));
  }
  StoredSample sample{listed.name, offset, std::vector<std::byte>(size)};
  read_unchanged(tar, *shard.tar, [&] {
    File::open_for_reading(tar).read_at(static_cast<int64_t>(offset), sample.bytes);
  });
  return sample;
}

}  // namespace bevatron
