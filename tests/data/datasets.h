#pragma once

#include <cstdint>
#include <vector>

#include "data/io/dataset_writer.h"
#include "data/io/indexed_dataset.h"

namespace bevatron::test {

using Ids = std::vector<int32_t>;

/// Writes a document per sequence, and returns `prefix`.
inline Path write_dataset(const Path& prefix, const std::vector<Ids>& sequences,
                          int64_t vocab_size = 60000) {
  DatasetWriter writer(prefix, vocab_size, true);
  for (const Ids& ids : sequences) writer.append({ids, {static_cast<int32_t>(ids.size())}, {1}});
  writer.finish();
  writer.commit();
  return prefix;
}

inline std::vector<Ids> read_dataset(const Path& prefix) {
  const IndexedDataset dataset(prefix);
  std::vector<Ids> sequences;
  for (int64_t sequence = 0; sequence < dataset.sequence_count(); ++sequence) {
    dataset.read(sequence, 0, sequences.emplace_back(dataset.length(sequence)));
  }
  return sequences;
}

}  // namespace bevatron::test
