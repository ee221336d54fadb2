#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "data/tokenizers/bpe_description.h"

namespace bevatron {

/// Turns one word into ids by merging pairs, the best-ranked and then the leftmost first, in
/// O(n log n). Thread-safe, given a Scratch per thread.
class BpeModel {
 public:
  class Scratch {
    friend BpeModel;
    /// A link in the list of the word's tokens; `id` is -1 once it is merged into its left.
    struct Symbol {
      int32_t id;
      int32_t previous;
      int32_t next;
    };
    std::vector<Symbol> symbols_;
    std::vector<uint64_t> candidates_;  ///< A heap of (rank << 32) + place.
  };

  explicit BpeModel(const BpeVocabulary& vocabulary);

  void encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const;

 private:
  static constexpr uint64_t kNoPair = ~uint64_t{0};
  struct Merge {
    uint64_t pair = kNoPair;
    uint32_t rank = 0;
    int32_t result = 0;
  };

  void add_merges(const BpeVocabulary& vocabulary);
  /// Where the pair is in `merges_`, or where it would go.
  size_t slot_of(uint64_t pair) const;
  const Merge* merge_at(const Scratch& scratch, int32_t place) const;
  void spell(std::string_view word, Scratch& scratch) const;
  void merge(Scratch& scratch) const;

  bool byte_level_;
  bool ignore_merges_;
  std::optional<int32_t> unknown_;
  bool fuses_unknown_;
  bool drops_unknown_;
  std::array<int32_t, 256> byte_ids_{};  ///< -1 where a byte has no token.
  /// By the text that they stand for; empty if no word or character is ever looked up.
  std::unordered_map<std::string, int32_t> ids_;
  std::vector<Merge> merges_;  ///< An open-addressed table, at most half full.
};

}  // namespace bevatron
