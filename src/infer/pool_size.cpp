#include "infer/pool_size.h"

#include <algorithm>
#include <limits>

#include "base/numbers.h"

namespace bevatron {
namespace {

/// The host's memory has other users, and kept prefixes fill any pool in time. So by default it
/// holds only so many tokens, or one whole context.
constexpr int64_t kUsualHostTokens = 16384;

}  // namespace

CacheBytes cache_bytes_of(const ModelSpec& model, DType dtype, int ranks) {
  const int64_t with_state = model.delta_net_layers.size();
  const int64_t row = model.latent ? model.latent->key_value_rank + model.latent->rotary_size
                                   : 2 * ceil_div(model.kv_groups, ranks) * model.head_size;
  const int64_t for_neighbours = reads_neighbours(model) ? model.hidden : 0;
  const DeltaNetShape& delta = model.delta_net;
  const int64_t values = delta.value_heads * delta.value_size;
  const int64_t state = values * delta.key_size +
                        (delta.conv_width - 1) * (2 * delta.key_heads * delta.key_size + values);
  return {((model.layers - with_state) * row + for_neighbours) * size_of(dtype),
          with_state * state / ranks * size_of(DType::f32)};
}

PoolSize choose_pool_size(const ModelSpec& model, CacheBytes bytes, const BatchLimits& limits,
                          int64_t spare_bytes, bool on_host) {
  const bool is_stated = limits.cache_bytes > 0;
  const auto shown = [](int64_t count) {
    return format_bytes(static_cast<double>(std::max<int64_t>(count, 0)));
  };
  if (is_stated && limits.cache_bytes > spare_bytes) {
    fail<UsageError>("--cache-memory-gb asks for {}, but the weights leave only {}; lower it",
                     shown(limits.cache_bytes), shown(spare_bytes));
  }
  const int64_t budget = is_stated ? limits.cache_bytes : spare_bytes / 2;
  const int64_t page_bytes = std::max<int64_t>(bytes.per_token * kPageTokens, 1);
  if (const int64_t least = 2 * (page_bytes + bytes.per_state); budget < least) {
    fail<UsageError>("the caches need at least {}, but have {}; {}", shown(least), shown(budget),
                     is_stated
                         ? "raise --cache-memory-gb"
                         : "free some memory, or hold the weights in fewer bytes with --bf16");
  }
  // A sequence leaves up to two states behind, at the ends of its prompt and of its text.
  const int64_t states = bytes.per_state == 0 ? 0
                                              : std::clamp<int64_t>(budget / 2 / bytes.per_state, 2,
                                                                    2 * limits.max_sequences + 2);
  const int64_t context_pages = ceil_div(longest_sequence(model), kPageTokens);
  int64_t pages = std::min((budget - states * bytes.per_state) / page_bytes,
                           std::numeric_limits<int32_t>::max() / kPageTokens / model.kv_groups);
  if (!is_stated) {
    pages = std::min(pages, limits.max_sequences * context_pages + 1);
    if (on_host)
      pages = std::min(pages, std::max(context_pages, kUsualHostTokens / kPageTokens) + 1);
  }
  return {static_cast<int32_t>(pages), static_cast<int32_t>(states)};
}

}  // namespace bevatron
