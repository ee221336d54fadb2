#include "data/io/file_digest.h"

#include <algorithm>
#include <vector>

#include "base/random.h"
#include "data/order/index_cache.h"

namespace bevatron {
namespace {

/// `read(offset, count)` gives those bytes.
template <class Read>
uint64_t digest_blocks(int64_t size, int64_t whole_bytes, const Read& read) {
  constexpr int64_t kStepBytes = int64_t{256} << 10;
  constexpr int64_t kSamples = 2048;
  constexpr int64_t kSampleBytes = 8192;
  RandomKey key = RandomKey{}.with(size);
  if (size <= std::max(whole_bytes, kSamples * kSampleBytes)) {
    for (int64_t offset = 0; offset < size; offset += kStepBytes) {
      key = key.with(fingerprint(read(offset, std::min(kStepBytes, size - offset))));
    }
    return key.value;
  }
  for (int64_t sample = 0; sample < kSamples; ++sample) {
    key =
        key.with(fingerprint(read((size - kSampleBytes) * sample / (kSamples - 1), kSampleBytes)));
  }
  return key.value;
}

}  // namespace

uint64_t file_digest(const Path& path, int64_t whole_bytes) {
  const File file = File::open_for_reading(path);
  std::vector<std::byte> block;
  return digest_blocks(file.size(), whole_bytes, [&](int64_t offset, int64_t count) {
    block.resize(count);
    file.read_at(offset, block);
    return std::span(block);
  });
}

uint64_t contents_digest(std::span<const std::byte> contents) {
  return digest_blocks(std::ssize(contents), kWholeDigestBytes, [&](int64_t offset, int64_t count) {
    return contents.subspan(offset, count);
  });
}

}  // namespace bevatron
