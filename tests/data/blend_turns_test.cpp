#include "data/order/blend_turns.h"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "base/random.h"
#include "data/order/shares.h"
#include "support/files.h"

namespace bevatron {
namespace {

/// The definition: each slot goes to the first of the sources that lag most.
std::vector<int64_t> sources_by_scanning(const std::vector<double>& weights, int64_t slots) {
  std::vector<double> taken(weights.size());
  std::vector<int64_t> sources;
  for (int64_t slot = 0; slot < slots; ++slot) {
    const auto now = static_cast<double>(std::max<int64_t>(slot, 1));
    int64_t choice = 0;
    double largest = weights[0] * now - taken[0];
    for (int64_t source = 1; source < std::ssize(weights); ++source) {
      if (const double lag = weights[source] * now - taken[source]; lag > largest) {
        choice = source;
        largest = lag;
      }
    }
    taken[choice] += 1;
    sources.push_back(choice);
  }
  return sources;
}

TEST(BlendTurns, AreThoseOfAScanOverAllSourcesAlsoWhereLagsTie) {
  using Weight = std::function<double(double unit)>;
  const std::vector<std::pair<std::string, Weight>> kinds{
      {"uniform", [](double unit) { return unit + 1e-3; }},
      {"equal", [](double) { return 1.0; }},
      {"nearly equal", [](double unit) { return 1 + unit * 1e-14; }},
      {"far apart", [](double unit) { return std::exp(-12 * unit); }},
      {"small integers", [](double unit) { return std::ceil(unit * 4 + 1e-9); }}};
  for (const auto& [kind, weight] : kinds) {
    for (const int count : {1, 2, 3, 7, 100}) {
      SCOPED_TRACE(kind + " of " + std::to_string(count));
      std::vector<double> weights(count);
      for (int k = 0; k < count; ++k) weights[k] = weight(random_unit(RandomKey{}.with(count), k));
      weights = normalized(weights);
      const std::vector<int64_t> expected = sources_by_scanning(weights, 20'000);

      const BlendTurns turns({.weights = weights, .shuffled = count != 3, .milestone_slots = 5000});
      EXPECT_EQ(turns.at(19'999).source, expected.back());  // The rest is then played again.
      std::vector<int64_t> counts(count);
      for (int64_t slot = 0; slot < std::ssize(expected); ++slot) {
        const auto [source, row] = turns.at(slot);
        ASSERT_EQ(source, expected[slot]) << slot;
        ASSERT_EQ(row, counts[source]++) << slot;
      }
      EXPECT_EQ(turns.counts_before(20'000), counts);
    }
  }
}

TEST(BlendTurns, ALaterRunStartsFromTheLastMilestoneInTheCache) {
  const test::TempFolder folder;
  const std::vector<double> weights = normalized(std::vector{0.31, 0.2, 0.77});
  const BlendTurns::Setup setup{
      .weights = weights, .cache = {folder.path(), {}}, .milestone_slots = 2048};
  const std::vector<int64_t> expected = BlendTurns({weights}).counts_before(9000);
  const auto files = [&] {
    return std::vector<Path>(std::filesystem::directory_iterator(folder.path()), {});
  };
  BlendTurns(setup).at(7000);
  const std::vector<Path> early = files();
  ASSERT_EQ(early.size(), 3);
  EXPECT_EQ(BlendTurns(setup).counts_before(9000), expected);

  for (const Path& file : early) std::filesystem::remove(file);
  EXPECT_EQ(BlendTurns(setup).counts_before(9000), expected);
  EXPECT_EQ(files().size(), 1);
}

}  // namespace
}  // namespace bevatron
