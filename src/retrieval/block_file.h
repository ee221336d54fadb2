#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.h"

// The tables of a project are safetensors files, which carry a format version and a key: the
// fingerprint of what they were made from.

namespace bevatron::retrieval {

/// The largest size that a project's files may state.
inline constexpr int64_t kMaxSetting = 1 << 26;

/// Of every file that `bevatron retro` writes.
inline constexpr int64_t kFormatVersion = 1;

void check_format_version(const Path& file, int64_t version);
[[noreturn]] void fail_damaged(const Path& file, std::string_view fault);

/// FOLDER/000000100000.safetensors
Path block_path(const Path& folder, int64_t first);

/// The file appears only once it is complete.
class BlockWriter {
 public:
  BlockWriter(Path path, uint64_t key, std::vector<SafetensorsEntry> entries);
  BlockWriter(const BlockWriter&) = delete;
  BlockWriter& operator=(const BlockWriter&) = delete;
  ~BlockWriter();

  void append(const Tensor& values) { writer_.append(values); }
  void commit();

 private:
  Path path_;
  Path partial_;
  SafetensorsWriter writer_;
};

/// A read-only view of the table `name`, which keeps the file mapped. It must have that type and
/// width, and that many rows unless `shape.rows` is negative.
Tensor map_table(const Path& path, uint64_t key, std::string_view name, DType dtype, Shape shape);

/// Item `number` of `count` that are spread evenly over `total`, in ascending order.
constexpr int64_t spread(int64_t number, int64_t count, int64_t total) {
  __extension__ using Wide = __int128;
  return static_cast<int64_t>(Wide{number} * total / count);
}

}  // namespace bevatron::retrieval
