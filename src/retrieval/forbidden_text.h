#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "data/sources/text_source.h"
#include "retrieval/chunk_table.h"
#include "retrieval/copy_finder.h"

namespace bevatron::retrieval {

/// What the samples of one run may not retrieve: the text that the run holds out of training, and
/// their own documents, which would hand them their labels. Text is known by its place, and its
/// copies by their tokens. Thread-safe.
class ForbiddenText {
 public:
  /// `table` must outlive this. Data without a training part holds nothing out.
  ForbiddenText(const ChunkTable& table, const PretrainingDataConfig& data);

  /// The sample's data set must stay open for as long as this object or the result is used.
  Exclusion for_sample(const SampleOrigin& origin) const;

 private:
  using Finders = std::vector<std::shared_ptr<const CopyFinder>>;

  void hold_out(const PretrainingDataConfig& data);
  bool is_held_out(const Chunk& chunk) const;
  bool is_found(const CopyFinder& finder, const Chunk& chunk) const;
  Finders finders_of(std::span<const SequenceRun> documents) const;

  const ChunkTable& table_;
  std::deque<IndexedDataset> sets_;
  /// For each corpus that is one of the run's sets: how many of its first sequences are trained on.
  std::vector<std::optional<int64_t>> trained_;
  std::optional<CopyFinder> held_out_;
  mutable std::mutex mutex_;
  /// By data set and first sequence: documents that are too long to read for each of their samples.
  mutable std::map<std::pair<const IndexedDataset*, int64_t>, std::shared_ptr<const CopyFinder>>
      long_documents_;
};

}  // namespace bevatron::retrieval
