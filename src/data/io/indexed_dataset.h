#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "base/files.h"
#include "data/io/index_file.h"

namespace bevatron {

/// Megatron's tokenized data, PREFIX.bin and PREFIX.idx, mapped read-only. A document is one or
/// more sequences. Opening takes constant time; each entry is checked when it is used. Thread-safe.
class IndexedDataset {
 public:
  /// Reading an id that is negative, or `vocab_size` or more, is an error; 0 allows any int32.
  explicit IndexedDataset(const Path& prefix, int64_t vocab_size = 0);

  const Path& prefix() const { return prefix_; }
  const IndexFile& index() const { return index_; }
  int64_t sequence_count() const { return index_.sequence_count(); }
  int64_t length(int64_t sequence) const { return index_.length(sequence); }

  /// Copies the tokens of `sequence` from place `first` on.
  void read(int64_t sequence, int64_t first, std::span<int32_t> into) const;

 private:
  /// Where a sequence begins in the .bin file, once it is known to end there too.
  const std::byte* locate(int64_t sequence) const;

  Path prefix_;
  IndexFile index_;
  MappedFile tokens_;
  int64_t id_limit_;
};

struct DatasetSummary {
  Path prefix;
  std::string format;  ///< "MMIDIDX", or "TNTIDX" for the old form.
  std::string dtype;   ///< As NumPy names it: "uint16".
  int64_t documents = 0;
  int64_t sequences = 0;
  int64_t tokens = 0;
  int64_t empty_sequences = 0;
  int64_t longest_sequence = 0;
  int64_t largest_id = -1;  ///< -1 if there are no tokens.
};

/// Reads every index entry and token, and throws an Error that names the first fault.
DatasetSummary verify_dataset(const Path& prefix, int64_t vocab_size = 0);

/// The prefix of the data set that `path` names, as its prefix or as its .bin or .idx file;
/// nothing if neither of that set's files exists.
std::optional<Path> find_dataset(const Path& path);

}  // namespace bevatron
