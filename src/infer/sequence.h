#pragma once

#include "infer/cache_pool.h"
#include "infer/sampling.h"
#include "models/spec.h"

namespace bevatron {

/// What all sequences of a model go by.
struct SequenceRules {
  ModelSpec model;
  int64_t pickable_ids = 0;
  int64_t context = 0;
};

/// One request on its way: which tokens the model has to read, and what becomes of their logits.
class Sequence {
 public:
  Sequence(SequenceId id, TokenRequest request, const SequenceRules& rules);

  SequenceId id() const { return event_.sequence; }
  RetroReading* reading() const { return request_.reading; }
  HeldText& held() { return held_; }
  const HeldText& held() const { return held_; }
  int64_t unread() const { return std::ssize(held_.keys) - held_.length; }
  Finish finish() const { return event_.finish; }

  /// How many tokens another's cache may stand in for: those whose logits are not needed.
  int64_t shareable() const;
  /// `position`, or the start of the image's tile that it lies in.
  int64_t boundary_before(int64_t position) const;
  /// Call once it has been given a part of the pool.
  void note_admission();

  /// Adds about so many unread tokens to the plan, and returns how many of their logits it wants.
  int64_t add_run(int64_t tokens, PassPlan& plan) const;
  /// Takes the next logits that it wanted.
  void take_logits(std::span<const float> logits, Sampler& sampler);
  /// Call after the pass and its logits, with the run's tokens.
  void advance(int64_t tokens);

  /// Whether the text has outgrown the context or its rotary frequencies. It must then give up its
  /// part of the pool, and start again.
  bool must_restart() const;
  void restart();

  /// What has happened since the last call, if anything.
  std::optional<SequenceEvent> take_event();

 private:
  void set_text(std::vector<int32_t> text);
  /// The first position whose logits are still needed.
  int64_t first_wanted() const;
  bool is_scoring() const;
  void pick(std::span<const float> logits, Sampler& sampler);

  const SequenceRules& rules_;
  TokenRequest request_;
  std::vector<int32_t> text_;  ///< All that the model is to read.
  int64_t read_length_ = 0;    ///< As in CachedRun.
  HeldText held_;
  int64_t scored_ = 0;
  int64_t generated_ = 0;
  IdCounts counts_;
  bool was_admitted_ = false;
  SequenceEvent event_;
};

}  // namespace bevatron
