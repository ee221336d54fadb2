#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "models/model.h"

namespace bevatron {

struct Sampling {
  double temperature = 1;  ///< 0 takes the likeliest id.
  int64_t top_k = 0;       ///< 0 keeps all.
  double top_p = 1;
};

/// Picks an id by `unit`, a uniform number in (0, 1). Top-p applies to what top-k leaves.
int32_t sample_id(std::span<const float> logits, const Sampling& sampling, double unit);

struct Generation {
  Sampling sampling;
  uint64_t seed = 0;
  int64_t max_tokens = 0;
  int64_t context = 0;     ///< The most tokens that the model may see at once.
  int64_t vocab_size = 0;  ///< Only ids below this are picked.
  int32_t stop_id = -1;
  int32_t end_of_turn = -1;  ///< A second one, in a conversation.
  /// The prompt's. With any, the prompt and `max_tokens` - 1 more must fit the context.
  std::vector<ImageTile> tiles;
  std::function<void(std::span<const float>)> on_logits;  ///< Optional; called before each pick.
  RetroReading* reading = nullptr;                        ///< For a model that reads neighbours.
  std::vector<int32_t> declared_stops;                    ///< Those of the model's settings.

  bool stops_at(int32_t id) const {
    return id == stop_id || id == end_of_turn || std::ranges::count(declared_stops, id) > 0;
  }
};

/// Continues `prompt`, calling `emit` with each new id, the stop id included. When the context is
/// full, the model starts again from its later half.
void generate(Model& model, Backend& backend, std::vector<int32_t> prompt,
              const Generation& generation, const std::function<void(int32_t)>& emit);

}  // namespace bevatron
