#pragma once

#include <vector>

#include "data/chat/turn_markers.h"

namespace bevatron {

/// The bytes of a text that the model writes in one turn, or a part of them.
struct AnswerSpan {
  size_t begin;
  size_t end;
  int turn;
};

/// The assistant's turns in `text`, which `renderer` wrote for all of `script`, in order. They are
/// what the template's {% generation %} blocks wrote or, without those, what follows the prompt
/// for each answer, up to its end marker. They never hold what another role said.
std::vector<AnswerSpan> find_answer_spans(const jinja::Text& text, const Script& script,
                                          const ChatRenderer& renderer, const TurnMarkers& markers);

}  // namespace bevatron
