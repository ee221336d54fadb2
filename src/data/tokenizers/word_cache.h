#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "data/tokenizers/bpe_model.h"

namespace bevatron {

/// One thread's way to a BpeModel. It remembers recent short words in 4 MiB, a cache line each.
class WordCache {
 public:
  explicit WordCache(const BpeModel& model) : model_(model) {}

  void encode(std::string_view word, std::vector<int32_t>& ids) {
    if (word.size() > kMaxBytes) return model_.encode(word, scratch_, ids);
    Entry& entry = entries_[std::hash<std::string_view>()(word) % kEntries];
    if (word == std::string_view(entry.word.data(), entry.word_size)) {
      for (int k = 0; k < entry.id_count; ++k) ids.push_back(entry.ids[k]);
      return;
    }
    const int64_t before = std::ssize(ids);
    model_.encode(word, scratch_, ids);
    if (std::ssize(ids) - before > kMaxIds) return;
    std::copy(ids.begin() + before, ids.end(), entry.ids.begin());
    std::ranges::copy(word, entry.word.begin());
    entry.word_size = static_cast<uint8_t>(word.size());
    entry.id_count = static_cast<uint8_t>(std::ssize(ids) - before);
  }

 private:
  static constexpr size_t kEntries = 1 << 16;
  static constexpr size_t kMaxBytes = 22;
  static constexpr int64_t kMaxIds = 10;

  struct alignas(64) Entry {
    std::array<int32_t, kMaxIds> ids;
    std::array<char, kMaxBytes> word;
    uint8_t word_size;
    uint8_t id_count;
  };

  const BpeModel& model_;
  BpeModel::Scratch scratch_;
  std::vector<Entry> entries_ = std::vector<Entry>(kEntries);
};

}  // namespace bevatron
