#include <gtest/gtest.h>

#include "base/random.h"
#include "comm/control/cube.h"
#include "comm/control/diagnosis.h"
#include "comm/control/roster.h"
#include "support/control_messages.h"
#include "support/messages.h"

namespace bevatron {
namespace {

using test::error_of;
using test::mentions;

TEST(Messages, ParseOnlyOnceComplete) {
  for (const Message& message : test::one_message_of_each_kind()) {
    const std::string bytes = encode_message(message);
    for (size_t length = 0; length < bytes.size(); ++length) {
      std::string_view start = std::string_view(bytes).substr(0, length);
      EXPECT_FALSE(parse_message(start));
      EXPECT_EQ(start.size(), length);
    }
    const std::string stream = bytes + "next";
    std::string_view rest = stream;
    EXPECT_EQ(encode_message(parse_message(rest).value()), bytes);
    EXPECT_EQ(rest, "next");
  }
}

TEST(Messages, RefuseWhatBreaksALimit) {
  const auto refusal = [](std::string_view bytes) {
    return error_of([&] { parse_message(bytes); });
  };
  EXPECT_TRUE(mentions(refusal("G"), {"not bevatron's protocol"}));
  EXPECT_TRUE(mentions(refusal("BEVA\xff\xff\xff\x7f"), {"outside"}));
  EXPECT_TRUE(mentions(refusal(encode_message(Hello{.rank = 4, .world_size = 4})), {"0 to 3"}));
  EXPECT_TRUE(mentions(refusal(encode_message(Hello{.world_size = 1 << 30})), {"outside"}));
}

TEST(Messages, HoldTheLargestJob) {
  Referral referral;
  for (const int other : cube_neighbours(0, kMaxWorldSize)) referral.neighbours.push_back({other});
  for (const Message& message :
       {Message(Welcome{std::vector<HostPlace>(16384)}), Message(referral)}) {
    const std::string bytes = encode_message(message);
    std::string_view rest = bytes;
    EXPECT_TRUE(parse_message(rest));
  }
}

TEST(Messages, DamageGivesAMessageOrAnError) {
  int refused = 0;
  for (const Message& message : test::one_message_of_each_kind()) {
    for (uint32_t trial = 0; trial < 1000; ++trial) {
      std::string bytes = encode_message(message);
      const RandomKey key = RandomKey{}.with(message.index()).with(trial);
      for (uint32_t i = 0; i <= trial % 3; ++i) {
        bytes[random_bits(key, i) % bytes.size()] = static_cast<char>(random_bits(key, ~i));
      }
      try {
        std::string_view rest = bytes;
        if (const auto parsed = parse_message(rest)) {
          EXPECT_EQ(encode_message(*parsed).size(), bytes.size() - rest.size());
        }
      } catch (const Error&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 1000);
}

TEST(Messages, LongValuesStillDifferWhenAbbreviated) {
  const std::string paths(5000, 'p');
  EXPECT_EQ(abbreviate(paths, 100).size(), 100);
  EXPECT_NE(abbreviate(paths + "a", 100), abbreviate(paths + "b", 100));
}

TEST(Roster, NamesTheSettingAndBothValues) {
  const Hello first{.world_size = 4, .settings = {{"--lr", "0.1"}, {"--seed", "1"}}};
  const auto against = [&](int world_size, std::vector<Setting> settings) {
    return find_disagreement(first,
                             {.rank = 1, .world_size = world_size, .settings = std::move(settings)})
        .value_or("");
  };
  EXPECT_EQ(against(4, {{"--seed", "1"}, {"--lr", "0.1"}}), "");
  EXPECT_TRUE(mentions(against(4, {{"--lr", "0.2"}}), {"--lr", "0.1 on rank 0", "0.2 on rank 1"}));
  EXPECT_TRUE(mentions(against(4, {{"--lr", "0.1"}, {"--seed", "1"}, {"--bf16", "on"}}),
                       {"--bf16", "not given on rank 0"}));
  EXPECT_TRUE(mentions(against(2, first.settings), {"world size", "4 on rank 0", "2 on rank 1"}));
}

TEST(Roster, CountsRanksByHostAndByCores) {
  const std::vector<Hello> hellos{{.rank = 0, .host = "a", .cores = "0-7"},
                                  {.rank = 1, .host = "b", .cores = "0-7"},
                                  {.rank = 2, .host = "a", .cores = "8-15"},
                                  {.rank = 3, .host = "a", .cores = "0-7"}};
  std::string places;
  for (const HostPlace& place : place_on_hosts(hellos)) {
    places +=
        fmt::format("{}/{}/{} ", place.local_rank, place.local_size, place.ranks_sharing_cores);
  }
  EXPECT_EQ(places, "0/3/2 0/1/1 1/3/1 2/3/2 ");
  EXPECT_EQ(name_ranks(std::vector{3}), "rank 3");
  EXPECT_EQ(name_ranks(std::vector{1, 4, 5, 6, 9}), "ranks 1, 4-6, 9");
}

RankState waiting(int awaited, const std::string& operation, double seconds) {
  return {.activity = {operation, awaited}, .unchanged_seconds = seconds};
}

std::string diagnosis(const std::vector<RankState>& ranks) {
  return diagnose_stall(ranks, 10).value_or("healthy");
}

TEST(Diagnosis, BlamesTheEndOfTheChain) {
  const RankState busy{.unchanged_seconds = 99};
  EXPECT_EQ(diagnosis({busy, busy}), "healthy");
  EXPECT_EQ(diagnosis({waiting(1, "a", 9), busy}), "healthy");
  EXPECT_TRUE(mentions(diagnosis({waiting(1, "a", 11), waiting(3, "b", 2), busy, busy}),
                       {"rank 3 is stalled", "rank 1 waits for it in b"}));
  EXPECT_TRUE(mentions(diagnosis({waiting(1, "a", 11), {.finished = true}}),
                       {"rank 1 has finished", "rank 0 waits for it in a"}));
  EXPECT_TRUE(mentions(diagnosis({waiting(1, "a", 11), waiting(2, "b", 1), waiting(1, "c", 1)}),
                       {"deadlocked: rank 1 waits for rank 2 in b; rank 2 waits for rank 1 in c"}));
}

/// The finding, and how many ranks were asked for it.
std::pair<std::string, int> inquire(const std::vector<RankState>& ranks) {
  Summary summary{.all_finished = true};
  for (int rank = 0; const RankState& state : ranks) summary.add(Summary::of(rank++, state, 10));
  Inquest inquest(static_cast<int>(ranks.size()), 10);
  std::vector<int> asked = inquest.open(summary);
  for (size_t i = 0; i < asked.size(); ++i) {
    for (const int next : inquest.hear(asked[i], ranks[asked[i]])) asked.push_back(next);
  }
  return {inquest.finding().value_or("healthy"), static_cast<int>(asked.size())};
}

TEST(Diagnosis, AnInquestAsksOnlyTheChainAndFindsWhatACensusWould) {
  const auto expect = [](const std::map<int, RankState>& unusual, int questions) {
    std::vector<RankState> ranks(kMaxWorldSize);
    for (const auto& [rank, state] : unusual) ranks[rank] = state;
    EXPECT_EQ(inquire(ranks), std::pair(diagnosis(ranks), questions));
    EXPECT_EQ(diagnosis(ranks) == "healthy", questions == 0);
  };
  const RankState busy{.unchanged_seconds = 99};
  const RankState finished{.finished = true, .unchanged_seconds = 99};
  expect({{7, busy}, {8, waiting(7, "a", 9)}}, 0);
  expect({{7, finished}}, 0);
  expect({{7, finished}, {16'000, busy}}, 2);
  expect({{5, waiting(9000, "a", 11)}, {9000, waiting(16'383, "b", 1)}}, 3);
  expect({{5, waiting(6, "a", 11)}, {6, waiting(70, "b", 1)}, {70, waiting(6, "c", 1)}}, 3);
}

TEST(Diagnosis, WaitsForTheLastRanksWhileTheyProgress) {
  const RankState finished{.finished = true, .unchanged_seconds = 99};
  EXPECT_EQ(diagnosis({finished, {.unchanged_seconds = 1}}), "healthy");
  EXPECT_TRUE(mentions(diagnosis({finished, {.unchanged_seconds = 11}}), {"rank 1 is stalled"}));
}

}  // namespace
}  // namespace bevatron
