#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/native/shard.h"

// The index of a native checkpoint has a search tree for each tensor, whose nodes are pages. Each
// link holds the checksum of the page that it leads to, so the one link in checkpoint.json vouches
// for every byte. docs/reference/formats.md specifies the encoding.

namespace bevatron {

/// An index file starts with its own length, in this many bytes.
inline constexpr int64_t kIndexLengthBytes = 8;

/// "index_00008.bin"
std::string index_file_name(int rank);

struct PageAddress {
  int rank = 0;  ///< Whose index file holds it.
  int64_t offset = 0;
  int64_t bytes = 0;
  uint64_t checksum = 0;

  auto operator<=>(const PageAddress&) const = default;
};

struct RowRange {
  int64_t first = 0;
  int64_t end = 0;
};

struct PageLink {
  PageAddress address;
  /// Ascending and apart. They hold all rows of the pieces below the link, and maybe others.
  std::vector<RowRange> rows;
};

/// Some of one tensor's pieces, and the ways to others.
struct IndexPage {
  std::vector<ShardRecord> shards;  ///< Each lists only its pieces of that tensor.
  std::vector<PageLink> links;
};

struct IndexedTensor {
  StoredTensor stored;
  IndexPage root;
};

using TensorTable = std::map<std::string, IndexedTensor, std::less<>>;

/// The root of the tensor `name`, which is added if it is new. Another shape or type than the table
/// has for it is an error about `folder`.
IndexPage& root_of(TensorTable& table, const std::string& name, const StoredTensor& stored,
                   const Path& folder);
/// Lists each piece in the root of its tensor.
void add_shard(TensorTable& table, ShardRecord shard, const Path& folder);
[[noreturn]] void fail_to_cover(const Path& folder, std::string_view name, Shape shape);

class IndexEncoder {
 public:
  void number(int64_t value);
  void word(uint64_t value);
  void page(const IndexPage& page);
  void table(const TensorTable& table);

  const std::string& bytes() const { return bytes_; }

 private:
  void text(std::string_view text);

  std::string bytes_;
};

/// Refuses what no IndexEncoder writes, with an error that names `origin`.
class IndexDecoder {
 public:
  IndexDecoder(std::string_view bytes, std::string origin)
      : rest_(bytes), origin_(std::move(origin)) {}

  int64_t number(int64_t least, int64_t most, std::string_view what);
  uint64_t word();
  IndexPage page(const std::string& name, const StoredTensor& stored);
  TensorTable table();
  void expect_end() const;

 private:
  std::string_view take(int64_t bytes);
  std::string_view text();
  /// Of things that follow, each of which takes at least a byte.
  int64_t count() { return number(0, std::ssize(rest_), "a count"); }
  StoredPiece piece(const std::string& name, const StoredTensor& stored, const ShardRecord& shard);
  PageLink link(Shape shape);
  [[noreturn]] void refuse(std::string_view fault) const;

  std::string_view rest_;
  std::string origin_;
};

}  // namespace bevatron
