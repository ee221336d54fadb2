#include "formats/megatron/grid.h"

#include <fmt/core.h>

#include "base/error.h"
#include "formats/megatron/expert_arguments.h"

namespace bevatron::megatron {

std::string StageGrid::folder_name(int64_t rank, int64_t stage, bool staged) const {
  return fmt::format("mp_rank_{:02}{}{}", rank % tp, staged ? fmt::format("_{:03}", stage) : "",
                     ep > 1 ? fmt::format("_{:03}", expert_set(rank)) : "");
}

StageGrid read_grid(const PickleFields& args) {
  const auto size = [&](const char* key, int64_t fallback) {
    const int64_t ranks = args.get(key, fallback);
    if (ranks < 1 || ranks > 1 << 12) fail("{}: `{}` cannot be {}", args.origin(), key, ranks);
    return ranks;
  };
  const int64_t tp = size("tensor_model_parallel_size", size("model_parallel_size", 1));
  if (read_expert_count(args) == 0) return {tp, 1, tp};
  return {tp, size("expert_model_parallel_size", 1), size("expert_tensor_parallel_size", tp)};
}

}  // namespace bevatron::megatron
