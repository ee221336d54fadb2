#pragma once

#include <array>
#include <optional>

#include "data/energon/tar.h"

namespace bevatron {

/// Writes a data set of dialogues that both Energon and this program read. Each sample has a member
/// .json with its "conversations", and then its images as .0.jpg, .1.png and so on. The folder
/// appears only when it is complete.
class DatasetBuilder {
 public:
  /// Refuses a folder that holds anything; with `overwrite`, anything but a data set.
  explicit DatasetBuilder(const Path& folder, bool overwrite = false);
  DatasetBuilder(const DatasetBuilder&) = delete;
  DatasetBuilder& operator=(const DatasetBuilder&) = delete;
  ~DatasetBuilder();

  /// `split` is a place in kSplitNames.
  void add(size_t split, const TarSample& sample);
  void finish();

 private:
  struct Split {
    std::optional<TarWriter> open_shard;
    std::vector<int64_t> counts;  ///< Of the finished shards.
  };

  static void close_shard(Split& split);

  Path folder_;
  Path staging_;
  bool replaces_ = false;
  std::array<Split, 3> splits_;
};

}  // namespace bevatron
