// libFuzzer's entry points; scripts/fuzz builds and runs this.
//
//   fuzzer SCRATCH                         lists the targets
//   fuzzer SCRATCH TARGET CORPUS [OPTION]  puts the target's seeds into CORPUS, and fuzzes it
//   fuzzer SCRATCH TARGET FILE...          runs the target on each file once

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "base/error.h"
#include "fuzz/target.h"

extern "C" int LLVMFuzzerRunDriver(int* argc, char*** argv, int (*run)(const uint8_t*, size_t));

int main(int argc, char** argv) {
  using namespace bevatron;
  if (argc < 2 || argc == 3 || !std::filesystem::is_directory(argv[1]) ||
      !std::filesystem::is_empty(argv[1])) {
    fmt::print(stderr, "usage: fuzzer EMPTY_FOLDER [TARGET CORPUS_OR_FILE... [OPTION...]]\n");
    return 2;
  }
  static const auto targets = test::fuzz_targets(std::filesystem::absolute(argv[1]));
  if (argc == 2) {
    for (const test::FuzzTarget& target : targets) fmt::print("{}\n", target.name);
    return 0;
  }
  static const auto chosen = std::ranges::find(targets, argv[2], &test::FuzzTarget::name);
  if (chosen == targets.end()) {
    fmt::print(stderr, "there is no target {}\n", argv[2]);
    return 2;
  }
  for (size_t seed = 0; std::filesystem::is_directory(argv[3]) && seed < chosen->seeds.size();
       ++seed) {
    test::replace_file(Path(argv[3]) / fmt::format("seed-{}", seed), chosen->seeds[seed]);
  }
  argv[2] = argv[0];
  argv += 2;
  argc -= 2;
  return LLVMFuzzerRunDriver(&argc, &argv, [](const uint8_t* data, size_t size) {
    chosen->accepts({reinterpret_cast<const char*>(data), size});
    return 0;
  });
}
