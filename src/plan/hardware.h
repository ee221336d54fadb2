#pragma once

#include <optional>
#include <span>
#include <string>

#include "backend/meta_backend.h"
#include "comm/recording/replay.h"
#include "train/rehearsal.h"

namespace bevatron {

/// What a run is forecast for: one rank's device, and the links between ranks.
struct Hardware {
  std::string name;
  int64_t usable_bytes = 0;  ///< For tensors.
  bool backs_gaps = false;   ///< Whether the arena's untouched gaps take memory, as on a GPU.
  DeviceRates rates;
  Network network;
  int64_t host_bytes = 0;  ///< A GPU's share of the usual server's memory.

  bool is_gpu() const { return rates.host_bytes > 0; }
  int64_t bytes_for(const RankMemory& memory) const {
    return memory.peak() + (backs_gaps ? memory.gaps : 0);
  }
};

/// The GPUs whose data sheets are known, from the smallest memory to the largest.
std::vector<Hardware> known_gpus();
std::optional<Hardware> find_gpu(std::string_view name);

/// One of `ranks` equal shares of a device at hand, which is measured for a run of this type.
Hardware share_of(Backend& backend, DType dtype, int ranks);

}  // namespace bevatron
