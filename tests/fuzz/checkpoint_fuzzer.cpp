// libFuzzer's entry point: each input takes the place of $FUZZ_FILE in the checkpoint $FUZZ_FOLDER.
// tests/fuzz/checkpoints builds and runs it.

#include <cstdint>
#include <cstdlib>

#include "fuzz/checkpoint_probe.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const char* folder = std::getenv("FUZZ_FOLDER");
  const char* file = std::getenv("FUZZ_FILE");
  bevatron::require(folder != nullptr && file != nullptr, "set FUZZ_FOLDER and FUZZ_FILE");
  bevatron::test::probe_checkpoint(folder, file, {reinterpret_cast<const char*>(data), size});
  return 0;
}
