#include "infer/scheduler.h"

#include <algorithm>

namespace bevatron {
namespace {

/// Computing fewer tokens twice costs less than another pass.
constexpr int64_t kTokensWorthWaiting = 8;
/// How many that wait for a prefix may be overtaken.
constexpr int64_t kMaxOvertaken = 256;

}  // namespace

void Scheduler::cancel(SequenceId id) {
  for (Sequences* list : {&running_, &waiting_}) {
    const auto sequence = std::ranges::find(*list, id, &Sequence::id);
    if (sequence == list->end()) continue;
    pool_.release(sequence->held(), sequence->reading() == nullptr);
    list->erase(sequence);
    return;
  }
}

PassPlan Scheduler::plan() {
  runs_.clear();
  takers_.clear();
  taken_ = 0;
  make_room_for_new_tokens();
  PassPlan plan{.pool = pool_.size()};
  // Those that generate never wait for a prompt to be read.
  for (Sequence& sequence : running_) {
    if (sequence.unread() == 1) add_run(sequence, plan);
  }
  for (Sequence& sequence : running_) {
    if (sequence.unread() > 1 && room_in(plan) > 0) add_run(sequence, plan);
  }
  admit_waiting(plan);
  if (!plan.runs.empty()) plan.copies = pool_.take_copies();
  return plan;
}

void Scheduler::make_room_for_new_tokens() {
  for (auto sequence = running_.begin(); sequence != running_.end();) {
    if (pool_.grow(sequence->held())) {
      ++sequence;
      continue;
    }
    const auto youngest = std::prev(running_.end());
    if (youngest == sequence) sequence = running_.end();
    suspend(youngest, true);
  }
}

void Scheduler::suspend(Sequences::iterator sequence, bool keep_cache) {
  pool_.release(sequence->held(), keep_cache && sequence->reading() == nullptr);
  waiting_.splice(waiting_.begin(), running_, sequence);
}

void Scheduler::admit_waiting(PassPlan& plan) {
  std::vector<const HeldText*> sources;
  for (const Sequence& sequence : running_) sources.push_back(&sequence.held());
  int64_t overtaken = 0;
  for (auto next = waiting_.begin(); next != waiting_.end() && overtaken < kMaxOvertaken;) {
    if (running() >= limits_.max_sequences || room_in(plan) <= 0) return;
    const auto sequence = next++;
    CachePool::Prefix prefix = pool_.find(sequence->held(), sequence->shareable(), sources);
    if (const int64_t start = sequence->boundary_before(prefix.length); start < prefix.length)
      prefix = pool_.find(sequence->held(), start, sources);
    if (gains_by_waiting(*sequence, prefix.length)) {
      ++overtaken;
      continue;
    }
    // A spare page for each keeps a newcomer from being suspended at once.
    if (!pool_.admit(sequence->held(), prefix, running())) return;
    running_.splice(running_.end(), waiting_, sequence);
    sources.push_back(&sequence->held());
    sequence->note_admission();
    add_run(*sequence, plan);
  }
}

bool Scheduler::gains_by_waiting(const Sequence& sequence, int64_t known) const {
  const int64_t shareable = sequence.shareable();
  return known < shareable &&
         std::ranges::any_of(
             running_,
             [&](const Sequence& other) {
               int64_t common = sequence.held().common_prefix(other.held(), shareable);
               // A state can be had only where the other's run will end.
               if (pool_.has_states()) common = other.shareable() <= common ? other.shareable() : 0;
               return common > other.held().length &&
                      common >= std::min(known + kTokensWorthWaiting, shareable);
             });
}

void Scheduler::add_run(Sequence& sequence, PassPlan& plan) {
  if (sequence.unread() == 0) return runs_.push_back({&sequence, 0});
  int64_t tokens = std::min(sequence.unread(), std::max<int64_t>(room_in(plan), 1));
  if (const int64_t shared = sequence.shareable() - sequence.held().length;
      pool_.has_states() && shared > 0) {
    tokens = std::min(tokens, shared);
  }
  takers_.insert(takers_.end(), sequence.add_run(tokens, plan), &sequence);
  runs_.emplace_back(&sequence, plan.runs.back().tokens);
}

void Scheduler::take_logits(std::span<const float> logits) {
  takers_.at(taken_++)->take_logits(logits, sampler_);
}

std::vector<SequenceEvent> Scheduler::finish_pass() {
  std::vector<SequenceEvent> events;
  for (const auto& [sequence, tokens] : runs_) {
    sequence->advance(tokens);
    const bool took_logits = std::ranges::count(takers_, sequence) > 0;
    if (!took_logits && sequence->unread() > 0 && sequence->held().length == sequence->shareable())
      pool_.keep_snapshot(sequence->held());
    if (auto event = sequence->take_event()) events.push_back(std::move(*event));
  }
  for (auto next = running_.begin(); next != running_.end();) {
    const auto sequence = next++;
    if (sequence->finish() != Finish::not_yet) {
      pool_.release(sequence->held(),
                    sequence->finish() != Finish::failed && sequence->reading() == nullptr);
      running_.erase(sequence);
    } else if (sequence->must_restart()) {
      suspend(sequence, false);
      sequence->restart();
    }
  }
  return events;
}

void Scheduler::abandon_pass() {
  for (Sequence& sequence : running_) pool_.release(sequence.held(), false);
  running_.clear();
  pool_.forget_kept();
}

}  // namespace bevatron
