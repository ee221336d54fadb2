#pragma once

#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "data/order/token_stream.h"
#include "data/sources/text_source.h"

namespace bevatron {

/// Finds the sequences that the flags give to each part, and opens each data set once.
class PartFiles {
 public:
  /// Checks the split and the weights. `config` must outlive this.
  explicit PartFiles(const PretrainingDataConfig& config);

  bool has_share(Part part) const;
  const Blend& blend(Part part) const;
  /// Whether each part has files of its own, rather than a share of common ones.
  bool has_own_files() const { return has_own_files_; }
  /// A range with some tokens for each prefix of the part's blend.
  std::vector<SequenceRange> ranges(Part part);

 private:
  SequenceRange range(const Path& prefix, Part part);

  const PretrainingDataConfig& config_;
  bool has_own_files_;
  std::map<Path, std::shared_ptr<const IndexedDataset>> datasets_;
};

}  // namespace bevatron
