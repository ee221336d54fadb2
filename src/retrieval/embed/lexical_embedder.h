#pragma once

#include <string_view>
#include <vector>

#include "retrieval/embed/embedder.h"

namespace bevatron::retrieval {

/// Counts in how many texts each word and pair of words occurs, in a table of fixed size.
class TermCounts {
 public:
  static constexpr int64_t kSlots = 1 << 20;

  void add(std::string_view text);
  /// The inverse document frequency of each slot.
  std::vector<float> weights() const;

 private:
  std::vector<int32_t> counts_ = std::vector<int32_t>(kSlots);
  int64_t texts_ = 0;
};

/// TF-IDF over words and pairs of words, projected at random onto vectors of length 1. It needs no
/// model, and finds passages that share rare words.
class LexicalEmbedder final : public Embedder {
 public:
  /// `weights` are those of a TermCounts.
  LexicalEmbedder(int64_t size, std::vector<float> weights);

  Tensor embed(std::span<const std::string> texts) override;

 private:
  int64_t size_;
  std::vector<float> weights_;
};

}  // namespace bevatron::retrieval
