#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "data/batch_source.h"

// What goes into a Batcher, and what comes out.

namespace bevatron {

class RetroReading;

struct Sampling {
  double temperature = 1;  ///< 0 takes the likeliest id.
  int64_t top_k = 0;       ///< 0 keeps all.
  double top_p = 1;        ///< It applies to what top-k leaves.
  /// Taken from the logit of an id that the sequence has generated: once, and for each time.
  double presence_penalty = 0;
  double frequency_penalty = 0;
  std::vector<std::pair<int32_t, float>> logit_bias;  ///< Added to those ids' logits.
};

struct TokenRequest {
  std::vector<int32_t> prompt;  ///< Never empty.
  int64_t max_tokens = 0;       ///< 0 only reads, and perhaps scores, the prompt.
  Sampling sampling;
  uint64_t seed = 1234;
  std::vector<int32_t> stop_ids;

  bool scores_generated = false;
  /// The prompt's tokens from this position on are scored. The first has no score, so it is at
  /// least 1. All that lies before may be shared with other sequences, and is then computed once.
  std::optional<int64_t> scores_from;
  int64_t alternatives = 0;  ///< How many of the likeliest ids come with each score.

  /// When the context is full, the text goes on from its later half, instead of ending.
  bool slides = false;
  std::vector<ImageTile> tiles;
  RetroReading* reading = nullptr;  ///< For a model that reads neighbours.
  /// Optional; called before each pick, with the logits of the whole vocabulary.
  std::function<void(std::span<const float>)> on_logits;
};

/// Scores are the model's own log-probabilities, before bias, penalties and temperature.
struct ScoredToken {
  int32_t id = 0;
  float logprob = 0;
  bool is_greedy = false;  ///< No id is likelier, and no lower one as likely.
  std::vector<std::pair<int32_t, float>> alternatives;  ///< The likeliest first.
};

using SequenceId = int64_t;

enum class Finish {
  not_yet,
  stop,     ///< The last token is one of `stop_ids`.
  length,   ///< It has `max_tokens` tokens, which may be none.
  context,  ///< The context is full.
  failed,   ///< See `error`. The other sequences go on.
};

/// What one step did for one sequence.
struct SequenceEvent {
  SequenceId sequence = 0;
  /// All that `scores_from` asks for. They come at once, with the sequence's first event.
  std::vector<ScoredToken> prompt_scores;
  /// A new token, which may be a stop id. Without `scores_generated` only its id is set.
  std::optional<ScoredToken> token;
  Finish finish = Finish::not_yet;  ///< With any other value, this is the last event.
  int64_t cached_tokens = 0;        ///< Those of the prompt that did not have to be computed.
  std::string error;
};

}  // namespace bevatron
