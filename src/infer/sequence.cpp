#include "infer/sequence.h"

#include <algorithm>
#include <string_view>

namespace bevatron {
namespace {

/// It is negative, as no id is.
int64_t key_of_tile(const ImageTile& tile) {
  const auto bytes = tile.patches.bytes();
  const std::string_view view(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  return ~static_cast<int64_t>(std::hash<std::string_view>()(view) >> 1);
}

}  // namespace

Sequence::Sequence(SequenceId id, TokenRequest request, const SequenceRules& rules)
    : rules_(rules), request_(std::move(request)), event_{.sequence = id} {
  // Nothing follows the last token of a prompt that is only scored.
  set_text({request_.prompt.begin(), request_.prompt.end() - (request_.max_tokens == 0 ? 1 : 0)});
  for (const ImageTile& tile : request_.tiles) {
    const int64_t end = std::min<int64_t>(tile.first_token + tile.token_count, std::ssize(text_));
    if (tile.first_token >= end) continue;
    const int64_t key = key_of_tile(tile);
    for (int64_t at = tile.first_token; at < end; ++at)
      held_.keys[at] = key ^ (at - tile.first_token);
  }
}

void Sequence::set_text(std::vector<int32_t> text) {
  const ModelSpec& model = rules_.model;
  text_ = std::move(text);
  read_length_ = std::ssize(text_);
  held_.keys.assign(text_.begin(), text_.end());
  held_.variant = rotary_variant(model.rotary, read_length_) << 32 |
                  rotary_variant(model.window_rotary.value_or(RotaryConfig()), read_length_);
}

bool Sequence::is_scoring() const {
  return request_.scores_from && *request_.scores_from + scored_ < std::ssize(request_.prompt);
}

int64_t Sequence::first_wanted() const {
  if (is_scoring()) return *request_.scores_from + scored_ - 1;
  return std::ssize(text_) - (request_.max_tokens > 0 ? 1 : 0);
}

int64_t Sequence::shareable() const {
  return reading() != nullptr ? 0 : boundary_before(first_wanted());
}

int64_t Sequence::boundary_before(int64_t position) const {
  for (const ImageTile& tile : request_.tiles) {
    if (position > tile.first_token && position < tile.first_token + tile.token_count)
      return tile.first_token;
  }
  return position;
}

void Sequence::note_admission() {
  if (!std::exchange(was_admitted_, true)) event_.cached_tokens = held_.length;
}

int64_t Sequence::add_run(int64_t tokens, PassPlan& plan) const {
  const int64_t first = held_.length;
  const int64_t shift = std::ssize(plan.tokens) - first;
  // Retro's chunks are laid out from the end of the prompt, which it therefore reads at once.
  int64_t end = reading() != nullptr ? std::ssize(text_) : first + tokens;
  for (const ImageTile& tile : request_.tiles) {
    if (tile.first_token < first || tile.first_token >= end) continue;
    const int64_t count = std::min<int64_t>(tile.token_count, std::ssize(text_) - tile.first_token);
    end = std::max(end, tile.first_token + count);
    plan.tiles.push_back({tile.patches, static_cast<int32_t>(tile.first_token + shift),
                          static_cast<int32_t>(count)});
  }
  plan.runs.push_back({static_cast<int32_t>(first), static_cast<int32_t>(end - first),
                       static_cast<int32_t>(read_length_), held_.state, held_.pages});
  plan.tokens.insert(plan.tokens.end(), text_.begin() + first, text_.begin() + end);
  plan.reading = reading();
  for (int64_t at = first_wanted(); at < end; ++at)
    plan.wanted.push_back(static_cast<int32_t>(at + shift));
  return std::max<int64_t>(end - first_wanted(), 0);
}

void Sequence::take_logits(std::span<const float> logits, Sampler& sampler) {
  if (event_.finish != Finish::not_yet) return;
  if (!all_finite(logits.first(rules_.pickable_ids))) {
    event_.finish = Finish::failed;
    event_.error =
        "the model's output is not finite: its weights have diverged, or they overflow --fp16";
  } else if (is_scoring()) {
    const int32_t id = request_.prompt[*request_.scores_from + scored_++];
    event_.prompt_scores.push_back(sampler.score(logits, id, request_.alternatives));
  } else {
    pick(logits, sampler);
  }
}

void Sequence::pick(std::span<const float> logits, Sampler& sampler) {
  if (request_.on_logits) request_.on_logits(logits);
  const double unit = random_unit(RandomKey{request_.seed}.with("sampling"), generated_++);
  const int32_t id =
      sampler.pick(logits.first(rules_.pickable_ids), request_.sampling, unit, counts_);
  event_.token = request_.scores_generated ? sampler.score(logits, id, request_.alternatives)
                                           : ScoredToken{id};
  ++counts_[id];
  text_.push_back(id);
  held_.keys.push_back(id);
  if (std::ranges::count(request_.stop_ids, id) > 0) {
    event_.finish = Finish::stop;
  } else if (generated_ == request_.max_tokens) {
    event_.finish = Finish::length;
  } else if (std::ssize(text_) > rules_.context && (!request_.slides || !request_.tiles.empty())) {
    event_.finish = Finish::context;
  }
}

void Sequence::advance(int64_t tokens) {
  held_.length += tokens;
  if (unread() == 0 && event_.finish == Finish::not_yet) event_.finish = Finish::length;
}

bool Sequence::must_restart() const {
  const int64_t length = std::ssize(text_);
  const auto switches = [&](const RotaryConfig& rotary) {
    return rotary.long_rope &&
           rotary_variant(rotary, length) != rotary_variant(rotary, read_length_);
  };
  const ModelSpec& model = rules_.model;
  return length > rules_.context || switches(model.rotary) ||
         (model.window_rotary && switches(*model.window_rotary));
}

void Sequence::restart() {
  if (std::ssize(text_) > rules_.context)
    return set_text({text_.end() - (rules_.context + 1) / 2, text_.end()});
  std::vector<int64_t> keys = std::move(held_.keys);
  set_text(text_);
  held_.keys = std::move(keys);
}

std::optional<SequenceEvent> Sequence::take_event() {
  if (!event_.token && event_.finish == Finish::not_yet) return std::nullopt;
  return std::exchange(
      event_, {.sequence = id(), .finish = event_.finish, .cached_tokens = event_.cached_tokens});
}

}  // namespace bevatron
