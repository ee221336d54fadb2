#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include "base/files.h"
#include "base/log.h"

namespace bevatron {

/// Read-only words, in memory or mapped from the cache.
struct IndexTable {
  std::shared_ptr<const void> owner;
  std::span<const uint32_t> words;
};

/// Keeps sample indices between runs. It only saves time: a file that is damaged or cannot be
/// written costs a warning, and ranks need not share the folder.
class IndexCache {
 public:
  using Builder = std::function<void(std::span<uint32_t> words)>;

  /// An empty `folder` keeps nothing.
  IndexCache(Path folder, Log log) : folder_(std::move(folder)), log_(std::move(log)) {}

  /// The `size` words that `build` writes. `key` spells out all that they depend on.
  IndexTable get(std::string_view key, int64_t size, const Builder& build);

 private:
  Path folder_;
  Log log_;
  bool writable_ = true;
};

/// A short digest of `bytes` for a key.
uint64_t fingerprint(std::span<const std::byte> bytes);

}  // namespace bevatron
