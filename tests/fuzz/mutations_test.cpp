// The fuzzers' targets on a few hundred seeded mutations each, which is quick enough for every
// build.

#include <random>

#include "fuzz/target.h"
#include "support/files.h"

namespace bevatron::test {
namespace {

void mutate(std::string& bytes, std::mt19937& random) {
  if (bytes.empty()) return;
  const size_t at = random() % bytes.size();
  switch (random() % 8) {
    case 0: bytes.erase(at, 1 + random() % 8); break;
    case 1: bytes.insert(at, bytes.substr(random() % bytes.size(), random() % 16)); break;
    case 2: bytes.replace(at, 4, "\xFF\xFF\xFF\x7F"); break;
    case 3: bytes[at] = 0; break;
    case 4: bytes[at] = static_cast<char>(random()); break;
    default: bytes[at] = static_cast<char>(bytes[at] + random() % 5 - 2);
  }
}

TEST(Mutations, OfEveryParsersInputAreAcceptedOrRefusedWithAnError) {
  constexpr size_t kTrials = 400;
  const TempFolder scratch;
  for (const FuzzTarget& target : fuzz_targets(scratch.path())) {
    SCOPED_TRACE(target.name);
    for (const std::string& seed : target.seeds) ASSERT_NO_THROW(target.parse(seed));
    std::mt19937 random(1);
    size_t refused = 0;
    for (size_t trial = 0; trial < kTrials; ++trial) {
      std::string bytes = target.seeds[trial / 2 % target.seeds.size()];
      for (size_t change = 0; change <= trial % 2; ++change) mutate(bytes, random);
      refused += target.accepts(bytes) ? 0 : 1;
    }
    EXPECT_GT(refused, kTrials / 4);
  }
}

}  // namespace
}  // namespace bevatron::test
