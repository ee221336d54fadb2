#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "formats/megatron/optimizer_reader.h"

// The distributed optimizer keeps the state of a rank's run of layers in one flat buffer. It holds
// no names: the parameters lie there in reverse order, in buckets, each at a multiple of 64.

namespace bevatron::megatron {

/// A row of values whose runs lie in different places.
class FlatValues {
 public:
  /// `run` has any number of leading dimensions of 1.
  void add(int64_t start, const TorchTensor& run);
  /// The values from `start` on, row after row. It is incomplete where runs are missing.
  TiledMatrix fold(int64_t start, Shape shape) const;

 private:
  std::map<int64_t, FileMatrix> runs_;
};

struct StateBucket {
  int64_t size = 0;  ///< Without the padding at its end.
  FlatValues mean;
  FlatValues variance;
  FlatValues master;
};

struct StateBuffer {
  std::vector<StateBucket> buckets;
  /// The one entry of `buckets` holds them all, and does not say where each ends.
  bool joined = false;

  int64_t size() const;
};

/// The buffers of one rank, gathered from its data-parallel group: the contents of
/// distrib_optim.pt, or of the sharding dp_zero_gather_scatter. Each of `links` is an optimizer's.
std::vector<StateBuffer> read_gathered_buffers(const TorchFile& file,
                                               std::span<const PickleValue* const> links);

struct FlatParameter {
  TiledMatrix weights;
  bool shared = false;  ///< A tied embedding under pipeline parallelism, which has its own bucket.
};

/// The state of each of `parameters`, which are in model order. Nothing unless they fill the buffer
/// exactly, and the master weights that it holds for each are that parameter's.
std::optional<std::vector<AdamMatrices>> split_buffer(const StateBuffer& buffer,
                                                      std::span<const FlatParameter> parameters,
                                                      const PickleFields& args);

/// Whether the last few values of the two are equal but for rounding to 16 bits.
bool is_master_of(const TiledMatrix& master, const TiledMatrix& weights);

}  // namespace bevatron::megatron
