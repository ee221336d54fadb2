#pragma once

#include <deque>
#include <mutex>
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
/// or made by a walk over the tar if there is none. Thread-safe.
class WebDataset {
 public:
  explicit WebDataset(DatasetEntry entry);

  const DatasetEntry& entry() const { return entry_; }
  /// Without the excluded samples.
  int64_t size() const { return starts_.back(); }
  StoredSample read(int64_t number) const;

 private:
  struct Shard {
    std::mutex loading;
    std::vector<uint64_t> offsets;
    std::vector<int64_t> excluded;  ///< Places in the tar, ascending.
  };

  std::vector<uint64_t> scan(const ShardEntry& shard, std::vector<int64_t>& excluded) const;
  std::vector<uint64_t> load_index(const ShardEntry& shard, std::vector<int64_t>& excluded) const;

  DatasetEntry entry_;
  std::vector<int64_t> starts_{0};  ///< The number of each shard's first sample, then the size.
  mutable std::deque<Shard> shards_;
};

}  // namespace bevatron
