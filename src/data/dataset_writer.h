#pragma once

#include <cstdint>
#include <vector>

#include "base/files.h"
#include "data/index_file.h"

namespace bevatron {

/// Consecutive documents, each of one or more sequences.
struct TokenizedDocuments {
  std::vector<int32_t> ids;
  std::vector<int32_t> sequence_lengths;
  /// For each document, the number of sequences up to its end.
  std::vector<int64_t> document_ends;
};

/// Writes the same PREFIX.bin and PREFIX.idx as Megatron, in constant memory. Nothing appears under
/// those names before commit().
class DatasetWriter {
 public:
  /// The vocabulary's size decides between 16- and 32-bit ids.
  DatasetWriter(const Path& prefix, int64_t vocab_size);

  void append(const TokenizedDocuments& documents);
  /// Does all the writing that is left, so that a full disk shows before anything is replaced.
  void finish();
  void commit();

 private:
  void write_header();

  TokenType token_type_;
  AtomicFile tokens_;
  AtomicFile index_;
  AtomicFile document_starts_;  ///< Scratch: the index's last table.
  int64_t sequence_count_ = 0;
  int64_t document_count_ = 0;
};

}  // namespace bevatron
