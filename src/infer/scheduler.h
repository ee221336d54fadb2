#pragma once

#include <list>
#include <vector>

#include "infer/batcher.h"
#include "infer/sequence.h"

namespace bevatron {

/// Decides which tokens of which sequences go into each pass. It runs no model.
class Scheduler {
 public:
  Scheduler(PoolSize pool, const BatchLimits& limits) : pool_(pool), limits_(limits) {}

  void add(Sequence sequence) { waiting_.push_back(std::move(sequence)); }
  void cancel(SequenceId id);
  int64_t waiting() const { return std::ssize(waiting_); }
  int64_t running() const { return std::ssize(running_); }

  PassPlan plan();
  /// Takes the logits of each of the plan's wanted tokens in turn.
  void take_logits(std::span<const float> logits);
  std::vector<SequenceEvent> finish_pass();
  /// After a pass that broke off, no cache can be trusted. The running sequences are dropped.
  void abandon_pass();

 private:
  using Sequences = std::list<Sequence>;

  void make_room_for_new_tokens();
  /// Puts it back at the head of the queue.
  void suspend(Sequences::iterator sequence, bool keep_cache);
  void admit_waiting(PassPlan& plan);
  /// Whether a running sequence is about to compute much more of its start than `known` tokens.
  bool gains_by_waiting(const Sequence& sequence, int64_t known) const;
  void add_run(Sequence& sequence, PassPlan& plan);
  int64_t room_in(const PassPlan& plan) const {
    return limits_.pass_tokens - std::ssize(plan.tokens);
  }

  CachePool pool_;
  BatchLimits limits_;
  Sampler sampler_;
  Sequences waiting_;
  Sequences running_;                                ///< The oldest first.
  std::vector<std::pair<Sequence*, int64_t>> runs_;  ///< Of the pass, with their tokens.
  std::vector<Sequence*> takers_;                    ///< Of each wanted token.
  size_t taken_ = 0;
};

}  // namespace bevatron
