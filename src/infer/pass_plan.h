#pragma once

#include <utility>
#include <vector>

#include "comm/communicator.h"
#include "data/batch_source.h"
#include "nn/kv_cache.h"

namespace bevatron {

class RetroReading;

/// Page 0 and state 0 belong to no sequence. They take the tokens that fill a pass up.
struct PoolSize {
  int32_t pages = 0;
  int32_t states = 0;  ///< 0 for a model without any.
};

/// What to copy before a pass, in this order: from, and to.
struct CacheCopies {
  std::vector<std::pair<int32_t, int32_t>> pages;
  std::vector<std::pair<int32_t, int32_t>> states;
};

/// All that a rank needs to know of one pass.
struct PassPlan {
  PoolSize pool;
  CacheCopies copies;
  std::vector<CachedRun> runs;  ///< None means that there is nothing to do.
  std::vector<int32_t> tokens;
  std::vector<ImageTile> tiles;
  std::vector<int32_t> wanted;      ///< The tokens after which logits are needed.
  RetroReading* reading = nullptr;  ///< It does not travel.
  bool dismisses = false;           ///< No pass follows.
};

/// Gives the other ranks of the group the first one's plan.
void share_plan(Communicator& group, PassPlan& plan);

}  // namespace bevatron
