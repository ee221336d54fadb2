#include "train/batches.h"

#include <gtest/gtest.h>

namespace bevatron::test {

std::vector<float> Generated::prompt_logprobs() const {
  std::vector<float> logprobs;
  logprobs.reserve(prompt_scores.size());
  for (const ScoredToken& token : prompt_scores) logprobs.push_back(token.logprob);
  return logprobs;
}

Batcher batcher_of(Rig& rig, const BatchLimits& limits) {
  return {rig.model, rig.config.model, rig.backend, rig.mesh, rig.config.model.vocab_size, limits};
}

std::vector<Generated> run_batch(Batcher& batcher, std::vector<TokenRequest> requests,
                                 int steps_apart) {
  std::vector<Generated> results(requests.size());
  std::map<SequenceId, Generated*> owners;
  for (size_t step = 0, next = 0; next < requests.size() || !batcher.idle(); ++step) {
    for (; next < requests.size() && next * steps_apart <= step; ++next) {
      requests[next].on_logits = [&logits = results[next].logits](auto row) {
        logits.insert(logits.end(), row.begin(), row.end());
      };
      owners[batcher.submit(requests[next])] = &results[next];
    }
    for (const SequenceEvent& event : batcher.step()) {
      Generated& result = *owners.at(event.sequence);
      EXPECT_EQ(result.finish, Finish::not_yet);
      if (result.ids.empty()) result.prompt_scores = event.prompt_scores;
      if (event.token) result.ids.push_back(event.token->id);
      result.finish = event.finish;
      result.cached_tokens = event.cached_tokens;
    }
  }
  return results;
}

Generated run_alone(Rig& rig, const TokenRequest& request) {
  Batcher batcher = batcher_of(rig);
  return run_batch(batcher, {request}).front();
}

void expect_same_bits(const Generated& actual, const Generated& expected) {
  EXPECT_EQ(actual.ids, expected.ids);
  EXPECT_EQ(actual.finish, expected.finish);
  EXPECT_TRUE(actual.logits == expected.logits);
  EXPECT_EQ(actual.prompt_logprobs(), expected.prompt_logprobs());
}

}  // namespace bevatron::test
