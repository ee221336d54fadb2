#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "data/sources/text_source.h"
#include "retrieval/database.h"

namespace bevatron::retrieval {

/// What tells a sample from any other.
int64_t sample_checksum(const Sample& sample);

/// The neighbours of some consecutive samples.
struct NeighbourBlock {
  Tensor samples;  ///< int64 [samples]: their checksums.
  Tensor ids;      ///< int64 [samples, chunks of a sample * width], padded with -1.
};

/// The stored neighbours of the first `samples` samples of one part, in one order.
struct NeighbourSet {
  Path folder;
  uint64_t database = 0;
  uint64_t search = 0;  ///< The Retriever's key.
  std::string order;    ///< For people: the flags behind the order.
  int64_t chunks_per_sample = 0;
  int64_t width = 0;  ///< Neighbours of a chunk.
  int64_t samples_per_block = 0;
  int64_t samples = 0;

  /// The place for the order that begins with these samples.
  static Path folder_for(const Project& project, Part part, const BatchSource& source);
  /// All sets of that part, the newest first.
  static std::vector<NeighbourSet> list(const Project& project, Part part);
  void write_description() const;

  Path block_file(int64_t sample) const;
  /// The block that holds `sample`, which is one of the set's.
  NeighbourBlock read_block(int64_t sample) const;
  void write_block(int64_t first_sample, const NeighbourBlock& block) const;
};

std::string describe_order(const PretrainingDataConfig& data, int64_t samples);

/// How many of the first samples in the unpermuted order a loader can ask for, given `first`.
inline int64_t samples_in_reach(const LoaderOrder& order, int64_t requested, const Sample& first) {
  return order.cyclic ? first.origin.row_count : requested;
}

/// Those of all parts.
std::vector<Path> prefixes_of(const PretrainingDataConfig& data);

}  // namespace bevatron::retrieval
