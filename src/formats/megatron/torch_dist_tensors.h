#pragma once

#include "formats/foreign/importer.h"
#include "formats/torch/distributed_reader.h"

// From the global arrays of a torch_dist folder to matrices, under the names of core_name().

namespace bevatron::megatron {

/// Adds the array, or each of the layers and experts that it stacks.
void add_array(FoundTensors& found, const std::string& name,
               const DistributedCheckpoint::Array& array);

/// The same for state that the distributed optimizer flattened. `array` has an axis for each of
/// `dims`, which counts the shards along it, and a last one for the values of a shard.
void add_flattened_array(FoundTensors& found, const std::string& name,
                         const DistributedCheckpoint::Array& array, std::span<const int64_t> dims);

}  // namespace bevatron::megatron
