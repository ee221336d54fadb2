#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/files.h"
#include "data/io/index_file.h"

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
  /// The vocabulary's size decides between 16- and 32-bit ids. Without `overwrite`, a file that
  /// exists is never touched, and the first byte that differs from it is an error.
  DatasetWriter(const Path& prefix, int64_t vocab_size, bool overwrite = false);

  void append(const TokenizedDocuments& documents);
  /// Does all the writing that is left, so that a full disk shows before anything is replaced.
  void finish();
  void commit();

 private:
  void write_header();
  void add_tokens(std::span<const std::byte> bytes);
  [[noreturn]] void refuse_to_replace() const;

  Path prefix_;
  std::optional<File> earlier_tokens_;  ///< The files that are there and must stay.
  std::optional<File> earlier_index_;
  TokenType token_type_;
  AtomicFile tokens_;
  AtomicFile index_;
  AtomicFile document_starts_;  ///< Scratch: the index's last table.
  int64_t token_bytes_ = 0;
  int64_t sequence_count_ = 0;
  int64_t document_count_ = 0;
};

}  // namespace bevatron
