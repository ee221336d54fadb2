#pragma once

#include "infer/batcher.h"
#include "infer/pass_plan.h"

namespace bevatron {

/// What the caches of all layers take on one of `ranks` tensor-parallel ranks.
struct CacheBytes {
  int64_t per_token = 0;
  int64_t per_state = 0;
};

CacheBytes cache_bytes_of(const ModelSpec& model, DType dtype, int ranks);

/// `spare_bytes` is what the weights leave of this rank's share of the device.
PoolSize choose_pool_size(const ModelSpec& model, CacheBytes bytes, const BatchLimits& limits,
                          int64_t spare_bytes, bool on_host);

}  // namespace bevatron
