#include "retrieval/embed/lexical_embedder.h"

#include <algorithm>
#include <cmath>

#include "base/random.h"
#include "checkpoint/native/checksum.h"
#include "retrieval/embed/words.h"

// Stored embeddings depend on all that is here: a change needs a new format version.

namespace bevatron::retrieval {
namespace {

/// Two terms that share their only channel would look like one.
constexpr uint32_t kChannelsPerTerm = 4;
/// Nearly every pair is rare, so at full weight pairs would drown the words.
constexpr float kPairWeight = 0.5;

struct Term {
  uint64_t hash = 0;
  float weight = 1;

  auto operator<=>(const Term&) const = default;
};

/// Each once, however often it occurs.
std::vector<Term> terms_of(std::string_view text) {
  std::vector<Term> terms;
  for (const std::string& word : words_of(text)) {
    const uint64_t hash = checksum_of(word);
    if (!terms.empty())
      terms.push_back({RandomKey{terms.back().hash}.with(hash).value, kPairWeight});
    terms.push_back({hash});
  }
  std::ranges::sort(terms, {}, &Term::hash);
  terms.erase(std::ranges::unique(terms).begin(), terms.end());
  return terms;
}

}  // namespace

void TermCounts::add(std::string_view text) {
  for (const Term& term : terms_of(text)) counts_[term.hash % kSlots] += 1;
  texts_ += 1;
}

std::vector<float> TermCounts::weights() const {
  std::vector<float> weights(kSlots);
  std::ranges::transform(counts_, weights.begin(), [&](int32_t count) {
    return std::log1p(static_cast<float>(texts_) / static_cast<float>(count + 1));
  });
  return weights;
}

LexicalEmbedder::LexicalEmbedder(int64_t size, std::vector<float> weights)
    : size_(size), weights_(std::move(weights)) {
  require(std::ssize(weights_) == TermCounts::kSlots, "there is a weight for each slot");
}

Tensor LexicalEmbedder::embed(std::span<const std::string> texts) {
  Tensor vectors = Tensor::on_host(DType::f32, {std::ssize(texts), size_});
  for (int64_t row = 0; row < vectors.rows(); ++row) {
    const std::span vector(vectors.data<float>(row), size_);
    std::ranges::fill(vector, 0);
    for (const Term& term : terms_of(texts[row])) {
      const float weight = term.weight * weights_[term.hash % TermCounts::kSlots];
      for (uint32_t draw = 0; draw < kChannelsPerTerm; ++draw) {
        const uint32_t bits = random_bits({term.hash}, draw);
        vector[(bits >> 1) % size_] += (bits & 1) != 0 ? weight : -weight;
      }
    }
    scale_to_unit_length(vector);
  }
  return vectors;
}

}  // namespace bevatron::retrieval
