#include "data/order/index_cache.h"

#include <unistd.h>
#include <xxhash.h>

#include <cstring>

#include "base/error.h"
#include "base/huge_pages.h"
#include "base/numbers.h"

namespace bevatron {
namespace {

// A file is its checksum, its key padded to 8 bytes, then the words. The version is part of the
// key: raise it when the words of any table change their meaning.
constexpr std::string_view kVersion = "bevatron sample index 1";
using Checksum = uint64_t;

IndexTable build_table(int64_t size, const IndexCache::Builder& build) {
  if (size == 0) return {};
  const int64_t bytes = size * int64_t{sizeof(uint32_t)};
  const bool fits = bytes / ::sysconf(_SC_PAGESIZE) < ::sysconf(_SC_PHYS_PAGES);
  // In small pages, a shuffle would miss the TLB on every swap.
  const std::shared_ptr<std::byte> memory = fits ? map_huge_pages(bytes) : nullptr;
  if (!memory) {
    fail(
        "the order of samples needs {}, more memory than this machine has; lower --train-samples "
        "or --train-iters",
        format_bytes(static_cast<double>(bytes)));
  }
  const std::span words(reinterpret_cast<uint32_t*>(memory.get()), size);
  build(words);
  return {memory, words};
}

IndexTable load_table(const Path& path, std::string_view key, int64_t size) {
  const auto file = std::make_shared<MappedFile>(path);
  const std::span<const std::byte> bytes = file->bytes();
  const size_t header_bytes = sizeof(Checksum) + key.size();
  if (bytes.size() == header_bytes + size * sizeof(uint32_t) &&
      std::memcmp(&bytes[sizeof(Checksum)], key.data(), key.size()) == 0) {
    const auto words = bytes.subspan(header_bytes);
    const Checksum checksum = fingerprint(words);
    if (std::memcmp(bytes.data(), &checksum, sizeof checksum) == 0) {
      return {file, std::span(reinterpret_cast<const uint32_t*>(words.data()), size)};
    }
  }
  fail("{} is damaged", path.string());
}

void save_table(const Path& path, std::string_view key, const IndexTable& table) {
  create_folder(path.parent_path());
  const Checksum checksum = fingerprint(std::as_bytes(table.words));
  AtomicFile output(path);
  output.file().write(std::as_bytes(std::span(&checksum, 1)));
  output.file().write(key);
  output.file().write(std::as_bytes(table.words));
  output.commit();
}

}  // namespace

IndexTable IndexCache::get(std::string_view key, int64_t size, const Builder& build) {
  if (folder_.empty()) return build_table(size, build);
  std::string full_key = fmt::format("{}\n{}\n", kVersion, key);
  full_key.resize(round_up(std::ssize(full_key), 8), '\n');
  const Path path =
      folder_ / fmt::format("{:016x}.order", fingerprint(std::as_bytes(std::span(full_key))));
  try {
    std::error_code ignored;
    if (std::filesystem::exists(path, ignored)) return load_table(path, full_key, size);
  } catch (const Error& error) {
    log_.warn("--data-cache-path: {}; building that index again", error.what());
  }
  IndexTable table = build_table(size, build);
  try {
    if (writable_) save_table(path, full_key, table);
  } catch (const Error& error) {
    log_.warn("--data-cache-path: {}; going on without saving indices", error.what());
    writable_ = false;
  }
  return table;
}

uint64_t fingerprint(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace bevatron
