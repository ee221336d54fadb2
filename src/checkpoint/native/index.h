#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/heritage.h"
#include "checkpoint/json_fields.h"
#include "checkpoint/rectangles.h"
#include "checkpoint/tokenizer_copy.h"

// checkpoint.json, which describes a native checkpoint. docs/checkpoints.md specifies it.

namespace bevatron {

/// Version 2 added towers and retrievers, and 3 the history of a run's data, declared ids and more
/// kinds of tokenizer. A checkpoint is written in the lowest version that holds it.
inline constexpr int64_t kFormatVersion = 3;
inline constexpr std::string_view kIndexName = "checkpoint.json";

/// A rectangle of a logical tensor, stored row after row in a shard.
struct StoredPiece {
  std::string name;
  Shape logical_shape;
  DType dtype = DType::f32;
  Rectangle area;
  int64_t offset = 0;
  int64_t block_rows = 1;           ///< Rows under one checksum; the last block may have fewer.
  std::vector<uint64_t> checksums;  ///< One for each block.
};

struct ShardRecord {
  std::string file;
  int64_t bytes = 0;
  int64_t header_bytes = 0;
  uint64_t header_checksum = 0;
  std::vector<StoredPiece> pieces;
};

OrderedJson shard_json(const ShardRecord& shard);
ShardRecord parse_shard(const JsonField& fields);

struct NativeIndex {
  CheckpointInfo info;
  std::vector<ShardRecord> shards;
};

/// Completes the checkpoint in `folder`, whose shards are written: adds the tokenizer's files and
/// the index, durably. Refuses shards that do not cover each of their tensors exactly once. `held`
/// has the tensors of info.heritage, for a caller that has kept their files open.
void write_index(const Path& folder, const CheckpointInfo& info,
                 const std::optional<TokenizerCopy>& tokenizer,
                 const std::vector<ShardRecord>& shards, CarriedTensors* held = nullptr);

/// Checks the index and the tokenizer's files against their checksums.
NativeIndex read_index(const Path& folder);

}  // namespace bevatron
