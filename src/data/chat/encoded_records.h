#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/batch_source.h"
#include "data/chat/conversation.h"

namespace bevatron {

/// Tokenized conversations, end to end in memory: a little over four bytes a token.
class EncodedRecords {
 public:
  void add(std::span<const int32_t> ids, const std::vector<bool>& trained);

  int64_t size() const { return std::ssize(offsets_) - 1; }
  int64_t token_count() const { return offsets_.back(); }
  int64_t trained_count() const { return trained_count_; }
  int64_t longest() const { return longest_; }
  /// Changes with any id, its place or its mask.
  uint64_t digest() const { return digest_; }

  /// The inputs are all of the record but its last token, and the labels all but its first.
  Sample sample(int64_t record) const;
  MarkedText operator[](int64_t record) const;

 private:
  std::vector<int32_t> ids_;
  std::vector<bool> trained_;
  std::vector<int64_t> offsets_{0};
  int64_t trained_count_ = 0;
  int64_t longest_ = 0;
  uint64_t digest_ = 0;
};

}  // namespace bevatron
