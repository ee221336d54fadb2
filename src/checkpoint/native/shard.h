#pragma once

#include <functional>
#include <vector>

#include "checkpoint/native/index.h"

namespace bevatron {

/// Gives `block`, a run of whole rows of piece number `piece`, in the piece's type. The result may
/// be strided, and need only last until the next call.
using BlockSource = std::function<Tensor(size_t piece, const Rectangle& block)>;

/// Writes one rank's shard durably. Of each piece, only name, shape, type and area are needed.
ShardRecord write_shard(const Path& folder, int rank, const std::vector<StoredPiece>& pieces,
                        const BlockSource& source);

/// Reads from one shard, and hands out nothing that has not matched its checksum.
class ShardReader {
 public:
  /// Checks the file's size, and with `checks_header` its header, which no read depends on.
  ShardReader(const Path& folder, const ShardRecord& shard, bool checks_header = true);

  /// Fills the part of `wanted` that `stored` holds, reading only the blocks that touch it.
  void read(const StoredPiece& stored, const TensorPiece& wanted);

 private:
  void read_checked(int64_t offset, std::span<std::byte> into, uint64_t checksum,
                    std::string_view what) const;

  File file_;
  RunBuffer buffer_;
};

}  // namespace bevatron
