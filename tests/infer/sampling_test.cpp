#include "infer/sampling.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "base/random.h"
#include "infer/detokenizer.h"

namespace bevatron {
namespace {

TEST(Sampler, FollowsTemperatureTopKTopPBiasAndPenalties) {
  const std::vector logits{std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};
  const auto per_thousand = [&](const Sampling& sampling) {
    std::vector<int> counts(4);
    for (int i = 0; i < 1000; ++i)
      ++counts[Sampler().pick(logits, sampling, (i + 0.5) / 1000, {{1, 2}})];
    return counts;
  };
  EXPECT_EQ(per_thousand({}), (std::vector{100, 400, 200, 300}));
  EXPECT_EQ(per_thousand({.temperature = 0}), (std::vector{0, 1000, 0, 0}));
  EXPECT_EQ(per_thousand({.temperature = 1e-300}), (std::vector{0, 1000, 0, 0}));
  EXPECT_EQ(per_thousand({.temperature = 1e300}), (std::vector{250, 250, 250, 250}));
  EXPECT_EQ(per_thousand({.temperature = 0.5}), (std::vector{33, 534, 133, 300}));
  EXPECT_EQ(per_thousand({.top_k = 2}), (std::vector{0, 571, 0, 429}));
  EXPECT_EQ(per_thousand({.top_p = 0.75}), (std::vector{0, 444, 222, 334}));
  EXPECT_EQ(per_thousand({.top_k = 3, .top_p = 0.75}), (std::vector{0, 571, 0, 429}));
  EXPECT_EQ(per_thousand({.logit_bias = {{1, -100}}}), (std::vector{167, 0, 333, 500}));
  EXPECT_EQ(per_thousand({.presence_penalty = std::log(2)}), (std::vector{125, 250, 250, 375}));
  EXPECT_EQ(per_thousand({.frequency_penalty = std::log(2)}), (std::vector{143, 143, 285, 429}));
}

TEST(Sampler, AgreesWithASortOfALargeVocabulary) {
  for (const double spread : {0.5, 20.0, 400.0}) {
    std::vector<float> logits(5003);
    for (size_t id = 0; id < logits.size(); ++id)
      logits[id] = static_cast<float>(spread * random_unit(RandomKey{1}, id));
    std::vector<int32_t> in_order(logits.size());
    std::iota(in_order.begin(), in_order.end(), 0);
    std::vector<int32_t> sorted = in_order;
    std::ranges::stable_sort(sorted, std::greater(), [&](int32_t id) { return logits[id]; });
    double total = 0;
    for (const float logit : logits) total += std::exp(double{logit});
    const auto reaching = [&](const std::vector<int32_t>& ids, double share) {
      double sum = 0;
      const int32_t id = *std::ranges::find_if(ids, [&](int32_t next) {
        return (sum += std::exp(double{logits[next]}) / total) >= share;
      });
      return std::pair(id, sum);
    };
    Sampler sampler;
    for (const double unit : {0.001, 0.3, 0.77, 0.999}) {
      EXPECT_EQ(sampler.pick(logits, {}, unit), reaching(in_order, unit).first);
      EXPECT_EQ(sampler.pick(logits, {.top_p = 0.9}, unit),
                reaching(sorted, unit * reaching(sorted, 0.9).second).first);
    }
    const ScoredToken token = sampler.score(logits, 5002, 3000);
    EXPECT_NEAR(token.logprob, logits[5002] - std::log(total), 1e-6 * (1 + spread));
    EXPECT_TRUE(std::ranges::equal(token.alternatives, std::span(sorted).first(3000), {},
                                   &std::pair<int32_t, float>::first));
    EXPECT_TRUE(all_finite(logits));
    logits.back() = INFINITY;
    EXPECT_FALSE(all_finite(logits));
  }
}

TEST(Detokenizer, GivesWholeCharactersAndReplacesAsPythonDoes) {
  const auto tokenizer = make_tokenizer({});
  const auto pieces = [&](std::string_view bytes) {
    Detokenizer text(*tokenizer);
    std::string all;
    for (const char byte : bytes) all += text.add(static_cast<uint8_t>(byte)) + "|";
    return all + text.finish();
  };
  EXPECT_EQ(pieces("aé😀"), "a||é||||😀|");
  EXPECT_EQ(pieces("\xE2\x82z\x80\xF0\x9F"), "||\uFFFDz|\uFFFD|||\uFFFD");
  EXPECT_EQ(pieces("\xED\xA0\xC0"), "|\uFFFD\uFFFD|\uFFFD|");
}

}  // namespace
}  // namespace bevatron
