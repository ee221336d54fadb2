#pragma once

#include "data/chat/pack_formats.h"
#include "data/chat/record_files.h"

namespace bevatron {

/// The rows of Megatron's --sft, tokenized. Each is a pack of conversations, and one sample.
class Packs {
 public:
  /// Reads the files in order. A row keeps its first `settings.max_tokens` tokens.
  Packs(const std::vector<Path>& files, const PackFormat& format, const Tokenizer& tokenizer,
        const RecordSettings& settings, const Log& log);

  int64_t size() const { return std::ssize(ends_); }
  const EncodedRecords& conversations() const { return conversations_; }
  uint64_t digest() const { return digest_; }

  /// Each conversation has its own positions and attention, and its last token has no label.
  Sample sample(int64_t row) const;

  struct Faults {
    FaultyRecords cut;
    FaultyRecords unlearned;                       ///< No token of them is in the loss.
    std::map<std::string, FaultyRecords> omitted;  ///< By the key that does not reach the text.
  };
  const Faults& faults() const { return faults_; }

 private:
  EncodedRecords conversations_;  ///< Each ends with one token more, as its last label.
  std::vector<int64_t> ends_;     ///< Of each row among those.
  uint64_t digest_ = 0;
  Faults faults_;
};

}  // namespace bevatron
