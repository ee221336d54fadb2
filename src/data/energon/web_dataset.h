#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "data/energon/catalog.h"

namespace bevatron {

/// The bytes of one sample in its tar, for read_tar_sample.
struct StoredSample {
  std::string_view shard;  ///< Its name in the data set.
  uint64_t offset = 0;
  std::vector<std::byte> bytes;
};

/// Reads the samples of a data set in any order. A shard's index is loaded when it is first needed,
/// or made by a walk over the tar if there is none. It is an Error if either file is no longer what
/// it was when the data set was opened. Thread-safe.
class WebDataset {
 public:
  explicit WebDataset(DatasetEntry entry);

  const DatasetEntry& entry() const { return entry_; }
  /// Without the excluded samples.
  int64_t size() const { return starts_.back(); }
  StoredSample read(int64_t number) const;

 private:
  /// What changes when a file is written.
  struct Stamp {
    int64_t size = 0;
    int64_t seconds = 0;
    int64_t nanoseconds = 0;

    bool operator==(const Stamp&) const = default;
  };

  struct Shard {
    std::optional<Stamp> tar;
    std::optional<Stamp> index;
    std::mutex loading;
    std::vector<uint64_t> offsets;
    std::vector<int64_t> excluded;  ///< Places in the tar, ascending.
  };

  /// Nothing if there is no such file.
  static std::optional<Stamp> stamp_of(const Path& file);
  /// Runs `read`. A change of `file` explains any Error of it, and voids any result.
  static void read_unchanged(const Path& file, const Stamp& stamp,
                             const std::function<void()>& read);

  void load_index(const ShardEntry& listed, Shard& shard) const;

  DatasetEntry entry_;
  std::vector<int64_t> starts_{0};  ///< The number of each shard's first sample, then the size.
  mutable std::deque<Shard> shards_;
};

}  // namespace bevatron
