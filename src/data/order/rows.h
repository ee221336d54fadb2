#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "data/batch_source.h"
#include "data/order/blend_turns.h"
#include "data/order/index_cache.h"
#include "data/order/token_stream.h"
#include "data/sources/data_history.h"

// The stages of Megatron's sample order. Each makes rows, or reorders those of other stages.

namespace bevatron {

/// Indices are 32-bit, which bounds the rows of a set and the sequences of all its epochs.
inline constexpr int64_t kMaxRows = UINT32_MAX;

/// Rows of seq_length + 1 tokens: a sample's inputs, and its last label. Thread-safe.
class Rows {
 public:
  virtual ~Rows() = default;

  /// How many rows there are before they repeat; at least 1.
  virtual int64_t size() const = 0;
  /// `number` may be size() or more.
  virtual SampleOrigin read(int64_t number, std::span<int32_t> row) const = 0;

 protected:
  SampleOrigin as_row(int64_t number, SampleOrigin origin) const {
    origin.row = number;
    origin.row_count = size();
    return origin;
  }
};

/// As many shuffled epochs of `range` as `wanted` rows need, cut into rows, which are shuffled too.
std::unique_ptr<Rows> pack_rows(const SequenceRange& range, int64_t wanted, int64_t seq_length,
                                uint32_t seed, IndexCache& cache);

/// `size` rows, each from the source that lags most behind its weight.
std::unique_ptr<Rows> blend_rows(std::vector<std::unique_ptr<Rows>> sources,
                                 BlendTurns::Setup turns, int64_t size);

/// How many of its first `count` rows such a blend takes from each source.
std::vector<int64_t> count_blended(const std::vector<double>& weights, int64_t count);

/// The rows of pack_rows for `planned`, and after them epoch upon epoch, each in a new order.
std::unique_ptr<Rows> lengthen_rows(const SequenceRange& range, int64_t planned, int64_t seq_length,
                                    uint32_t seed, IndexCache& cache);

/// Those of `first`, and then those of `rest` from its row `skipped` on.
std::unique_ptr<Rows> chain_rows(std::unique_ptr<Rows> first, std::unique_ptr<Rows> rest,
                                 int64_t skipped);

/// The `size` training rows of a run whose data has changed. `ranges` are those of its flags.
std::unique_ptr<Rows> changed_rows(const DataHistory& history,
                                   const std::vector<SequenceRange>& ranges, int64_t size,
                                   int64_t seq_length, IndexCache& cache);

/// The cyclic loader: a new permutation for each pass over `source`, which must have a microbatch
/// for every rank.
std::unique_ptr<Rows> cycle_rows(std::unique_ptr<Rows> source, const LoaderOrder& order);

}  // namespace bevatron
