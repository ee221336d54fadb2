#include "data/chat/turn_markers.h"

#include <algorithm>

#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

constexpr size_t kMaxMarkerBytes = 80;
constexpr size_t kMaxSampleBytes = 4096;

/// What stands between a turn's text and the next turn's, or the end.
std::string text_after(const jinja::Text& text, const Script& script, int turn) {
  size_t begin = std::string::npos;
  for (const jinja::Mark& mark : text.marks) {
    if (script.turn_of(mark) == turn) begin = mark.end;
    if (script.turn_of(mark) > turn && mark.begin >= begin) {
      return text.bytes.substr(begin, mark.begin - begin);
    }
  }
  return begin == std::string::npos ? "" : text.bytes.substr(begin);
}

}  // namespace

TurnMarkers::TurnMarkers(const ChatRenderer& renderer, const Tokenizer& tokenizer,
                         const std::string& eos) {
  const Conversation sample{{Role::system, "Guide ships."},
                            {Role::user, "Where?"},
                            {Role::assistant, "North."},
                            {Role::user, "When?"},
                            {Role::assistant, "Now."}};
  const Script script = renderer.script_of(sample);
  // Some templates need a system message, and some refuse one.
  const auto after = [&](int turn, int turns, bool prompts) {
    for (const int first : {1, 0}) {
      const auto start = script.messages.begin();
      if (const auto text = renderer.try_render(script, {start + first, start + turns}, prompts)) {
        return text_after(*text, script, turn);
      }
    }
    return std::string();
  };
  const std::string prompt = after(1, 2, true);
  const std::string asked = after(1, 2, false);
  const std::string inner = after(2, 5, false);
  const std::string last = after(2, 3, false);
  if (!eos.empty()) tokens_.push_back(eos);
  std::vector<int32_t> ids;
  tokenizer.encode((prompt + inner + last).substr(0, kMaxSampleBytes), ids);
  for (const int32_t& id : ids) {
    const std::string token(trimmed(tokenizer.decode({&id, 1})));
    if (tokenizer.is_added(id) && !token.empty() && !is_marker(token)) tokens_.push_back(token);
  }
  header_ = trimmed(std::string_view(prompt).substr(shared_size(prompt, asked)));

  // Where questions and answers end alike, what follows the first marker closes or continues the
  // conversation, as a header that is written unasked does.
  const auto after_question = markers_in(asked);
  const auto shared = markers_in(std::string_view(inner).substr(0, shared_size(inner, last)));
  if (!shared.empty()) {
    const bool end_alike = !after_question.empty() && trimmed(last).ends_with(trimmed(asked));
    inner_end_ = last_end_ = end_alike ? after_question.front() : shared.back();
    return;
  }
  if (const auto markers = markers_in(inner); !markers.empty()) inner_end_ = markers.front();
  if (const auto markers = markers_in(last); !markers.empty()) last_end_ = markers.front();
}

std::string_view TurnMarkers::first_piece(std::string_view text) const {
  for (const std::string& token : tokens_) {
    if (text.starts_with(token)) return text.substr(0, token.size());
  }
  const std::string_view head = text.substr(0, kMaxMarkerBytes);
  const size_t close = head[0] == '<'           ? head.find_first_of("<> \n", 1)
                       : head.starts_with("[|") ? head.find_first_of("[] \n", 1)
                       : head[0] == '[' ? head.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ_/", 1)
                                        : head.npos;
  if (close != head.npos && close > 1 && head[close] == (head[0] == '<' ? '>' : ']')) {
    return head.substr(0, close + 1);
  }
  const auto is_letter = [](char byte) { return (byte | 0x20) >= 'a' && (byte | 0x20) <= 'z'; };
  const size_t letters = std::ranges::find_if_not(text, is_letter) - text.begin();
  return text.substr(0, letters > 0 ? letters : first_character(text).size);
}

bool TurnMarkers::is_marker(std::string_view piece) const {
  return std::ranges::count(tokens_, piece) > 0 ||
         (piece.size() > 2 && (piece[0] == '<' || piece[0] == '['));
}

std::vector<std::string_view> TurnMarkers::markers_in(std::string_view text) const {
  std::vector<std::string_view> markers;
  for (; !text.empty(); text.remove_prefix(first_piece(text).size())) {
    if (is_marker(first_piece(text))) markers.push_back(first_piece(text));
  }
  return markers;
}

size_t TurnMarkers::shared_size(std::string_view a, std::string_view b) const {
  size_t size = 0;
  while (size < a.size() && size < b.size()) {
    const std::string_view piece = first_piece(a.substr(size));
    if (piece != first_piece(b.substr(size))) break;
    size += piece.size();
  }
  return size;
}

size_t TurnMarkers::prompt_size(std::string_view written, size_t words,
                                std::string_view prompt) const {
  const size_t shared = shared_size(written, prompt);
  if (header_.empty() || shared == prompt.size()) return shared;
  // The template may end the question in another way once it is answered.
  const std::string_view opening = first_piece(header_);
  const size_t at = written.substr(0, words).rfind(is_marker(opening) ? opening : header_);
  if (at == written.npos) return shared;
  return std::max(shared, at + shared_size(written.substr(at), header_));
}

size_t TurnMarkers::closing_size(std::string_view written, std::string_view closing) const {
  const size_t shared = shared_size(written, closing);
  const size_t onward = std::min(written.find_first_not_of(" \n", shared), written.size());
  for (const std::string_view marker : markers_in(written)) {
    const auto at = static_cast<size_t>(marker.data() - written.data());
    if (at > onward) break;
    // Where the template ends no answer, the model stops by opening the next turn.
    const bool opens_next = at == onward && !ends_last_answer();
    if (marker == inner_end_ || marker == last_end_ || opens_next) return at + marker.size();
  }
  return written.substr(0, shared).find_last_not_of(" \n") + 1;
}

}  // namespace bevatron
