#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/checkpoint.h"
#include "checkpoint/heritage.h"
#include "checkpoint/native/index_builder.h"
#include "checkpoint/native/index_search.h"
#include "checkpoint/tokenizer_copy.h"

// checkpoint.json, which describes a native checkpoint. docs/reference/formats.md specifies it.

namespace bevatron {

/// Version 2 added towers and retrievers, and 3 the history of a run's data, declared ids and more
/// kinds of tokenizer. Version 4 moved the pieces out, into the pages of index files.
inline constexpr int64_t kFormatVersion = 4;

struct NativeIndex {
  CheckpointInfo info;
  TableSource table;
  uint64_t fingerprint = 0;
};

/// Completes the checkpoint in `folder`, whose shards and index files are written: adds the
/// tokenizer's files and checkpoint.json, durably. `held` has the tensors of info.heritage, for a
/// caller that has kept their files open.
void write_index(const Path& folder, const CheckpointInfo& info,
                 const std::optional<TokenizerCopy>& tokenizer, const IndexRoot& root,
                 CarriedTensors* held = nullptr);

/// Checks checkpoint.json and the tokenizer's files against their checksums.
NativeIndex read_index(const Path& folder);

}  // namespace bevatron
