#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/io/indexed_dataset.h"
#include "params/param.h"

namespace bevatron::retrieval {

/// Consecutive sequences of a data set.
struct SequenceRun {
  const IndexedDataset* dataset = nullptr;
  IndexRange sequences;
};

/// Knows some documents again elsewhere, however the text was cut into documents and
/// sequences, and with or without end tokens. A stretch that two documents share is a copy if it
/// goes on, in both directions, until one of them ends, or if it has kLongStretch tokens. It takes
/// a byte of memory for each token. Thread-safe.
class CopyFinder {
 public:
  static constexpr int64_t kLongStretch = 128;

  /// Of the documents that `text` touches. The data sets must outlive this.
  CopyFinder(std::span<const SequenceRun> text, int32_t eod);

  /// Whether those tokens of a sequence hold part of a copy.
  bool finds(const IndexedDataset& dataset, int64_t sequence, IndexRange tokens) const;

 private:
  /// The checksum of a few tokens, or of a whole short document, and where they start.
  struct Anchor {
    uint32_t checksum = 0;
    uint32_t run = 0;
    uint32_t sequence = 0;
    uint32_t start = 0;
  };

  void add_document(uint32_t run, IndexRange document);
  /// The places in `text` of a copy that has `anchor` at place `at`; none if there is no copy.
  IndexRange copy_at(std::span<const int32_t> text, int64_t at,
                     std::span<const int32_t> anchor) const;

  std::vector<SequenceRun> runs_;
  int32_t eod_;
  std::vector<Anchor> anchors_;  ///< By checksum.
};

}  // namespace bevatron::retrieval
