#include "checkpoint/native/checksum.h"

#include <xxhash.h>

// Where the library offers it, this redirects the calls to the widest SIMD code that the CPU has.
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif

namespace bevatron {

uint64_t checksum_of(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace bevatron
