#pragma once

#include "infer/batcher.h"
#include "train/rig.h"

// Running requests through a rig's model.

namespace bevatron::test {

/// All that came of one request.
struct Generated {
  std::vector<int32_t> ids;
  std::vector<float> logits;  ///< Behind each of them.
  std::vector<ScoredToken> prompt_scores;
  Finish finish = Finish::not_yet;
  int64_t cached_tokens = 0;

  std::vector<float> prompt_logprobs() const;
};

Batcher batcher_of(Rig& rig, const BatchLimits& limits = {});
/// The requests join `steps_apart` steps after each other.
std::vector<Generated> run_batch(Batcher& batcher, std::vector<TokenRequest> requests,
                                 int steps_apart = 0);
/// With a batcher of its own.
Generated run_alone(Rig& rig, const TokenRequest& request);

/// Fails the test unless the results have the same bits.
void expect_same_bits(const Generated& actual, const Generated& expected);

}  // namespace bevatron::test
