#include "data/sources/text_source.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "data/datasets.h"
#include "data/order/shares.h"
#include "data/order/shuffle.h"
#include "data/prefetcher.h"
#include "data/sources/mock_source.h"
#include "support/files.h"
#include "support/messages.h"

namespace bevatron::test {
namespace {

/// `count` documents of `length` tokens, whose ids count up from `first`.
std::vector<Ids> counting(int count, int length, int first = 0) {
  std::vector<Ids> documents(count, Ids(length));
  for (Ids& ids : documents) {
    std::iota(ids.begin(), ids.end(), first);
    first += length;
  }
  return documents;
}

std::vector<Ids> tokens_of(const BatchSource& source, int64_t first, int64_t count) {
  std::vector<Ids> rows(count);
  for (int64_t k = 0; k < count; ++k) rows[k] = source.sample(first + k).tokens;
  return rows;
}

class Pretraining : public ::testing::Test {
 protected:
  void add(const char* name, const std::vector<Ids>& documents) {
    config.blend.prefixes.push_back(write_dataset(folder / name, documents));
  }
  std::unique_ptr<BatchSource> train(int64_t samples) {
    return std::move(open_pretraining_data(config, {samples, 0, 0}, recorded.log())[0]);
  }
  std::vector<Ids> train_tokens(int64_t samples) { return tokens_of(*train(samples), 0, samples); }
  std::string fault(PerPart<int64_t> requested = {4, 4, 4}) {
    return error_of([&] { open_pretraining_data(config, requested, {}); });
  }

  const TempFolder folder;
  RecordedLog recorded;
  PretrainingDataConfig config{{.seq_length = 4, .vocab_size = 60000}, {.split = {1, 0, 0}}};
};

// The values are from NumPy 2.4 and PyTorch 2.16.
TEST(Order, LongShufflesAndSumsEqualThoseOfNumpyAndTorch) {
  const auto probes = [](const std::vector<uint32_t>& order) {
    return std::vector{order[0], order[1], order[50000], order[99999]};
  };
  std::vector<uint32_t> order(100000);
  std::iota(order.begin(), order.end(), 0U);
  NumpyShuffler(3).shuffle(order);
  EXPECT_EQ(probes(order), std::vector({79528U, 53876U, 36954U, 71530U}));
  EXPECT_EQ(probes(torch_permutation(100000, 3)), std::vector({58986U, 64086U, 51179U, 92099U}));

  std::vector<double> harmonic(300);
  for (int k = 0; k < 300; ++k) harmonic[k] = 1.0 / (k + 1);
  EXPECT_EQ(normalized(harmonic)[0], 0x1.45f9f3be2ac8ap-3);  // A running sum ends in b.
}

TEST(Order, SplitsRoundAsEachUpstreamDoes) {
  using Bounds = std::array<int64_t, 4>;
  EXPECT_EQ(split_bounds({1, 1, 1}, 250, false), (Bounds{0, 83, 167, 250}));
  EXPECT_EQ(split_bounds({1, 1, 1}, 250, true), (Bounds{0, 84, 167, 250}));
  EXPECT_EQ(split_bounds({1, 1, 0}, 5, false), (Bounds{0, 2, 5, 5}));
}

TEST_F(Pretraining, AnEpochReadsEveryTokenOnceAndPartsShareNone) {
  std::vector<Ids> documents = counting(100, 7);
  for (int at = 0; at < 100; at += 5) documents.insert(documents.begin() + at, Ids());
  add("set", documents);
  config.split = {80, 40, 0};
  const auto [train, valid, test] = open_pretraining_data(config, {100, 50, 9}, {});
  EXPECT_EQ(test, nullptr);
  std::multiset<int32_t> seen;
  for (const Ids& row : tokens_of(*train, 0, (64 * 7 - 1) / 4)) seen.insert(row.begin(), row.end());
  for (const Ids& row : tokens_of(*valid, 0, (36 * 7 - 1) / 4)) seen.insert(row.begin(), row.end());
  EXPECT_EQ(std::set(seen.begin(), seen.end()).size(), seen.size());
  EXPECT_EQ(seen.size(), 700 - 2 * 4);  // All but the tail of each part.
  for (int number = 0; number < 100; ++number) {
    const Sample sample = train->sample(number);
    for (int at = 0; at < 4; ++at) {
      if (sample.tokens[at] % 7 == 6) continue;
      EXPECT_EQ(sample.labels[at], sample.tokens[at] + 1);
    }
  }
}

TEST_F(Pretraining, ReadingPastTheEndWrapsAround) {
  add("set", counting(1, 41));
  const auto source = train(10);
  EXPECT_EQ(tokens_of(*source, 5'000'000'000, 10), tokens_of(*source, 0, 10));
  config.blend.weights = {1};
  const auto blended = train(2);
  EXPECT_EQ(tokens_of(*blended, 0, 20), tokens_of(*source, 0, 20));
}

TEST_F(Pretraining, ALopsidedBlendOfTinySetsFinishesAndReportsEpochs) {
  add("rare", counting(2, 10, 1000));
  add("common", counting(2, 10));
  config.blend.weights = {0.001, 0.999};
  const std::vector<Ids> rows = train_tokens(10000);
  EXPECT_EQ(std::ranges::count_if(rows, [](const Ids& row) { return row[0] >= 1000; }), 10);
  EXPECT_TRUE(mentions(recorded.info, {"rare, 2.00 epochs", "common, 1998.00 epochs"}));
}

TEST_F(Pretraining, ABlendWithoutWeightsIsOneEpochOfEachAndWarnsOfRepeats) {
  add("long", counting(1, 121));
  add("short", counting(1, 41, 1000));
  const std::vector<Ids> rows = train_tokens(50);
  EXPECT_EQ(std::set(rows.begin(), rows.begin() + 40).size(), 40);
  EXPECT_TRUE(mentions(recorded.warnings, {"50 samples", "only 40", "weights"}));
}

TEST_F(Pretraining, CyclicRanksAgreeOnTheEpoch) {
  add("ten", counting(1, 41));
  const std::vector<Ids> samples = train_tokens(10);
  config.order = {.cyclic = true, .sharded = false, .micro_batch = 2, .dp_size = 3};
  const auto source = train(10);
  for (int64_t epoch = 0; epoch < 4; ++epoch) {
    const std::vector<uint32_t> order = torch_permutation(10, epoch);
    for (int rank = 0; rank < 3; ++rank) {
      Ids expected = samples[order[rank]];
      std::ranges::copy(samples[order[rank + 3]], std::back_inserter(expected));
      EXPECT_EQ(load_microbatches(*source, {6 * epoch, 6, 2, rank, 3})[0].tokens, expected);
    }
  }
}

TEST_F(Pretraining, FewerSamplesThanRanksTrainOrAreRefusedAtOnce) {
  add("two", counting(1, 9));
  EXPECT_EQ(load_microbatches(*train(1), {0, 8, 1, 7, 8})[0].token_count(), 4);
  config.order = {.cyclic = true, .dp_size = 8};
  EXPECT_TRUE(mentions(fault({2, 0, 0}), {"cyclic", "8 ranks", "only 2"}));
}

TEST_F(Pretraining, EmptyAndShortPartsAreNamed) {
  add("small", counting(10, 3));
  config.split = {969, 30, 1};
  EXPECT_TRUE(mentions(fault(), {"--split 969,30,1", "valid", "10 sequences", "small"}));
  EXPECT_NE(train(4), nullptr);
  config.split = {9, 1, 0};
  EXPECT_NE(open_pretraining_data(config, {4, 4, 0}, recorded.log())[1], nullptr);
  EXPECT_TRUE(mentions(recorded.warnings, {"valid part", "3 tokens", "--seq-length 4"}));
  config.seq_length = 27;
  EXPECT_TRUE(mentions(fault(), {"train part", "small", "27 tokens", "--seq-length 27"}));
  write_dataset(folder / "small", std::vector<Ids>(10));
  EXPECT_TRUE(mentions(fault(), {"small", "no tokens"}));
  write_dataset(folder / "small", {});
  EXPECT_TRUE(mentions(fault(), {"small", "no documents"}));
}

TEST_F(Pretraining, BadSettingsAreNamed) {
  EXPECT_TRUE(mentions(fault(), {"--data-path", "--mock-data"}));
  add("set", counting(10, 3));
  EXPECT_TRUE(mentions(fault({int64_t{1} << 40, 0, 0}), {"epochs", "--train-samples"}));
  config.blend.weights = {0};
  EXPECT_TRUE(mentions(fault(), {"--data-path", "weight 0"}));
  config.split = {0, 0, 0};
  EXPECT_TRUE(mentions(fault(), {"--split 0,0,0"}));
  config.part_blends[0] = config.blend;
  EXPECT_TRUE(mentions(fault(), {"either", "--train-data-path"}));
}

TEST_F(Pretraining, TheCacheIsReusedAndNeverChangesTheOrder) {
  add("a", counting(50, 7));
  add("b", counting(50, 5, 1000));
  config.blend.weights = {1, 2};
  const std::vector<Ids> expected = train_tokens(200);
  config.cache_folder = folder / "new/cache";
  EXPECT_EQ(train_tokens(200), expected);
  std::map<Path, std::string> files;
  for (const auto& entry : std::filesystem::directory_iterator(config.cache_folder)) {
    files[entry] = contents_of(entry);
    std::filesystem::last_write_time(entry, {});
  }
  EXPECT_EQ(files.size(), 2);
  EXPECT_EQ(train_tokens(200), expected);
  EXPECT_EQ(recorded.warnings, "");

  for (const auto& [path, good] : files) {
    EXPECT_TRUE(std::filesystem::last_write_time(path) == std::filesystem::file_time_type());
    std::string flipped = good;
    flipped.back() ^= 1;
    for (const std::string& damaged : {flipped, good.substr(0, good.size() / 2), std::string()}) {
      recorded.warnings.clear();
      write_file_atomically(path, damaged);
      EXPECT_EQ(train_tokens(200), expected);
      EXPECT_TRUE(mentions(recorded.warnings, {path.string(), "damaged"}));
      EXPECT_TRUE(contents_of(path) == good);
    }
  }
}

TEST_F(Pretraining, TheCacheNoticesOtherLengthsWithTheSameTotals) {
  std::vector<Ids> documents = counting(50, 7);
  add("set", documents);
  config.cache_folder = folder / "cache";
  train(80);
  for (int k = 0; k < 10; ++k) {
    documents[k].pop_back();
    documents[49].push_back(k);
  }
  write_dataset(folder / "set", documents);
  const std::vector<Ids> cached = train_tokens(80);
  config.cache_folder.clear();
  EXPECT_EQ(cached, train_tokens(80));
}

TEST_F(Pretraining, RanksWithSeparateFoldersAgreeThoughOneCannotWrite) {
  add("set", counting(50, 7));
  config.cache_folder = folder / "cache";
  const std::vector<Ids> expected = train_tokens(200);
  const TempFolder other;
  config.blend.prefixes = {write_dataset(other / "copy", counting(50, 7))};
  config.cache_folder = other / "copy.bin/cache";  // Not even root can write there.
  EXPECT_EQ(train_tokens(200), expected);
  EXPECT_TRUE(mentions(recorded.warnings, {"--data-cache-path", "without saving"}));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(other.path()), {}), 2);
}

TEST_F(Pretraining, MockDataIsRepeatableAndLearnable) {
  DataSettings settings{.seq_length = 256, .vocab_size = 50, .eod = 7};
  const auto mock = mock_source({969, 30, 1});
  const auto [first, valid, test] = mock->open(settings, {9, 9, 9}, {});
  const std::vector<Ids> rows = tokens_of(*first, 0, 40);
  EXPECT_EQ(rows, tokens_of(*mock->open(settings, {40, 0, 0}, {})[0], 0, 40));
  EXPECT_EQ(std::set(rows.begin(), rows.end()).size(), 40);
  EXPECT_NE(valid->sample(0).tokens, rows[0]);
  std::map<int32_t, std::array<int, 50>> followers;
  for (const Ids& row : rows) {
    for (size_t at = 1; at < row.size(); ++at) ++followers[row[at - 1]].at(row[at]);
  }
  EXPECT_EQ(followers.size(), 50);
  const Sample unseen = valid->sample(0);
  int guessed = 0;
  for (int at = 0; at < 256; ++at) {
    const auto& counts = followers[unseen.tokens[at]];
    guessed += std::ranges::max_element(counts) - counts.begin() == unseen.labels[at] ? 1 : 0;
  }
  EXPECT_GT(guessed, 200);
  ++settings.seed;
  EXPECT_NE(rows, tokens_of(*mock->open(settings, {40, 0, 0}, {})[0], 0, 40));
}

TEST_F(Pretraining, AWholePartPredictsEveryTokenButEachFilesFirstOnce) {
  add("a", counting(37, 3));
  add("single", counting(1, 1, 500));
  add("b", counting(3, 3, 1000));
  const auto [source, count] = open_whole_part(config, Part::train);
  EXPECT_EQ(count, 28 + 2);
  Ids labels;
  for (int64_t number = 0; number < count; ++number) {
    std::ranges::copy(source->sample(number).labels, std::back_inserter(labels));
  }
  Ids expected = counting(1, 110, 1)[0];
  std::ranges::copy(counting(1, 8, 1001)[0], std::back_inserter(expected));
  EXPECT_EQ(labels, expected);
  EXPECT_EQ(source->sample(count).loss_mask, std::vector<float>{0});
  EXPECT_TRUE(
      mentions(error_of([&] { open_whole_part(config, Part::test); }), {"test", "--split"}));
}

TEST_F(Pretraining, MicrobatchesCarryMasksResetsCutsAndPadding) {
  add("set", {{1, 9}, {2, 3, 4, 9}, {9}, {5, 6, 7, 8}});
  config.seq_length = 5;
  config.eod = 9;
  config.eod_mask_loss = config.reset_position_ids = config.reset_attention_mask = true;
  const auto source = open_whole_part(config, Part::train).source;
  const Microbatch batch = load_microbatches(
      *source, {.global_batch = 2, .micro_batch = 2, .max_length = 4, .token_multiple = 5})[0];
  EXPECT_EQ(batch.tokens, (Ids{1, 9, 2, 3, 9, 9, 5, 6, 0, 0}));
  EXPECT_EQ(batch.labels, (Ids{9, 2, 3, 4, 9, 5, 6, 7, 0, 0}));
  EXPECT_EQ(batch.positions, (Ids{0, 1, 0, 1, 0, 0, 0, 1, 0, 0}));
  EXPECT_EQ(batch.loss_mask, (std::vector<float>{1, 0, 1, 1, 0, 0, 1, 1, 0, 0}));
  EXPECT_EQ(batch.segment_offsets, (Ids{0, 2, 4, 5, 6, 8, 10}));
  EXPECT_EQ(batch.loss_weight(), 5);
  EXPECT_EQ(batch.token_keys.size(), 10);
  EXPECT_EQ(batch.token_keys[6], (1 << 24) + 2);
  const Microbatch cut = load_microbatches(*source, {.max_length = 2})[0];
  EXPECT_EQ(cut.segment_offsets, (Ids{0, 2}));
}

TEST_F(Pretraining, ThePrefetcherGivesWhatIsAskedAndThrowsOnlyForThat) {
  add("set", counting(1, 13));
  config.vocab_size = 10;
  const auto source = open_whole_part(config, Part::train).source;
  Prefetcher prefetcher(*source);
  prefetcher.prefetch({.first_sample = 1});
  EXPECT_EQ(prefetcher.take({.first_sample = 1})[0].tokens, (Ids{4, 5, 6, 7}));
  EXPECT_EQ(prefetcher.take({.first_sample = 1})[0].tokens, (Ids{4, 5, 6, 7}));
  prefetcher.prefetch({.first_sample = 2});
  EXPECT_EQ(prefetcher.take({.first_sample = 0})[0].tokens, (Ids{0, 1, 2, 3}));
  EXPECT_TRUE(mentions(error_of([&] { prefetcher.take({.first_sample = 2}); }),
                       {"set.bin", "id 10 at place 10"}));
  prefetcher.prefetch({.first_sample = 2});  // An error that nobody takes is dropped.
}

}  // namespace
}  // namespace bevatron::test
