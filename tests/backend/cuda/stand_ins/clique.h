#pragma once

#include <map>
#include <string>

#include "backend/cuda/stand_ins/driver.h"

namespace bevatron::stand_in {

struct Peer {
  std::shared_ptr<Wire> wire;
  std::string gpu;  ///< Names its host too.
};

/// Connects to the other processes that give this name, and returns them by rank.
std::map<int, Peer> join_clique(Call& call, const std::string& name, int rank, int ranks,
                                const std::string& gpu);

}  // namespace bevatron::stand_in
