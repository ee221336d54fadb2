// On fresh uniform tokens no model can beat ln 32 = 3.47, except by reading the answer in its
// neighbours. So a low loss proves that cross-attention works, or else that it leaks.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "train/retro_rig.h"

namespace bevatron::test {
namespace {

constexpr int64_t kVocabulary = 32;
constexpr int64_t kLength = 32;
constexpr int64_t kChunk = 8;
constexpr double kChance = 3.4;

TrainConfig proof_config() {
  TrainConfig config = small_retro();
  ModelSpec& model = config.model;
  model.layers = 6;
  model.hidden = 32;
  model.ffn_hidden = 128;
  model.heads = model.kv_groups = 2;
  model.head_size = 16;
  model.vocab_size = kVocabulary;
  model.max_positions = kLength;
  model.init_std = 0.1;
  model.retro->chunk_length = kChunk;
  model.retro->attention_gate = 1;
  config.schedule = {.micro_batch = 16, .global_batch = 16, .seq_length = kLength};
  config.learning_rate = {.max_lr = 3e-3, .style = DecayStyle::constant};
  config.optimizer = {.settings = {0.9, 0.95, 1e-8}};
  return config;
}

/// A chunk's first neighbour is `known` tokens of text from that chunk's start on, then noise, and
/// its second is all noise. The text is that of the sample `offset` later.
class Oracle final : public BatchSource {
 public:
  explicit Oracle(int64_t known, int64_t offset = 0) : known_(known), offset_(offset) {}

  Sample sample(int64_t number) const override {
    std::vector<int32_t> text(kLength + 1);
    for (int64_t place = 0; place <= kLength; ++place) text[place] = token("text", number, place);
    Sample sample = TextSource({text}).sample(0);
    std::vector<int32_t>& found = sample.neighbours.tokens;
    for (int64_t start = 0; start < kLength; start += kChunk) {
      for (int64_t place = 0; place < 4 * kChunk; ++place) {
        found.push_back(place < known_ ? token("text", number + offset_, start + place)
                                       : token("noise", number, std::ssize(found)));
      }
    }
    return sample;
  }

 private:
  static int32_t token(std::string_view stream, int64_t number, int64_t place) {
    return random_bits(RandomKey{}.with(stream).with(number), place) % kVocabulary;
  }

  int64_t known_;
  int64_t offset_;
};

/// The loss at each position, over samples that training never saw.
std::vector<double> held_out_losses(Rig& rig, const BatchSource& source) {
  constexpr int64_t kSamples = 256;
  const Microbatch batch = microbatch_of(source, 1 << 20, kSamples);
  const Tensor logits = rig.model.whole().logits(batch);
  std::vector<double> losses(kLength);
  for (int64_t row = 0; row < logits.rows(); ++row) {
    const std::span scores(logits.data<float>(row), kVocabulary);
    double total = 0;
    for (const float score : scores) total += std::exp(score);
    losses[row % kLength] += (std::log(total) - scores[batch.labels[row]]) / kSamples;
  }
  return losses;
}

double mean(std::span<const double> values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

TEST(RetroProof, TrueContinuationsHelpAndAnotherSamplesDoNot) {
  Mesh mesh;
  Rig rig(proof_config(), mesh);
  const Oracle helps(2 * kChunk);
  double loss = 0;
  do {
    for (int step = 0; step < 100; ++step) rig.step(helps);
    loss = mean(held_out_losses(rig, helps));
  } while (loss >= 1.5 && rig.progress.iteration < 2000);
  const double swapped = mean(held_out_losses(rig, Oracle(2 * kChunk, 1)));
  RecordProperty("result", fmt::format("{:.2f} at step {}, swapped {:.2f}", loss,
                                       rig.progress.iteration, swapped));
  EXPECT_LT(loss, 1.5);
  EXPECT_GE(swapped, kChance);
}

TEST(RetroProof, ANeighbourThatHoldsTheChunkItselfLeaksNothing) {
  Mesh mesh;
  Rig rig(proof_config(), mesh);
  const Oracle trap(kChunk);
  for (int step = 0; step < 600; ++step) rig.step(trap);
  const auto [least, most] = std::ranges::minmax(held_out_losses(rig, trap));
  RecordProperty("result", fmt::format("{:.2f} to {:.2f}", least, most));
  EXPECT_GE(least, kChance);
}

}  // namespace
}  // namespace bevatron::test
