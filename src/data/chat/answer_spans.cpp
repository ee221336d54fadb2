#include "data/chat/answer_spans.h"

#include <algorithm>
#include <ranges>

namespace bevatron {
namespace {

using jinja::Mark;
using jinja::Text;

std::vector<AnswerSpan> generated_spans(const Text& text, const Script& script) {
  const Conversation& turns = script.conversation;
  std::vector<AnswerSpan> spans;
  int turn = 0;
  for (const Mark& mark : text.marks) {
    if (script.turn_of(mark) != Script::kNoTurn) turn = script.turn_of(mark);
    if (mark.source != jinja::kGenerated) continue;
    const auto answer =
        std::ranges::find(turns | std::views::drop(turn), Role::assistant, &ChatTurn::role);
    if (answer != turns.end()) {
      spans.push_back({mark.begin, mark.end, static_cast<int>(answer - turns.begin())});
    }
  }
  return spans;
}

/// Finds the answers of a template that does not mark them. A template may rewrite earlier turns,
/// so the text of a shorter conversation need not begin that of the whole. But both hold the same
/// strings of the record, and from the end of such a string on they can be compared.
class AnswerSearch {
 public:
  AnswerSearch(const Text& text, const Script& script, const ChatRenderer& renderer,
               const TurnMarkers& markers)
      : text_(text),
        script_(script),
        renderer_(renderer),
        markers_(markers),
        ends_(script.sources.size()),
        first_bytes_(script.messages.size(), std::string::npos) {
    for (const Mark& mark : text.marks) {
      if (Script::is_input(mark)) ends_[mark.source].push_back(mark.end);
      if (const int turn = script.turn_of(mark); turn != Script::kNoTurn) {
        first_bytes_[turn] = std::min(first_bytes_[turn], mark.begin);
      }
    }
  }

  std::vector<AnswerSpan> spans() const {
    std::vector<AnswerSpan> spans;
    for (int turn = 0; turn < std::ssize(first_bytes_); ++turn) {
      if (role_of(turn) != Role::assistant || first_bytes_[turn] == std::string::npos) continue;
      // The short context keeps the work in proportion to the length of the conversation.
      std::vector<jinja::Value> context = short_context(turn);
      std::optional<size_t> begin = start_of(turn, context);
      if (!begin && std::ssize(context) < turn) {
        context.assign(script_.messages.begin(), script_.messages.begin() + turn);
        begin = start_of(turn, context);
      }
      add_spans(turn, begin.value_or(first_bytes_[turn]), std::move(context), spans);
    }
    return spans;
  }

 private:
  Role role_of(int turn) const { return script_.conversation[turn].role; }

  /// The system message, the last question, and any calls that have just been answered.
  std::vector<jinja::Value> short_context(int turn) const {
    int recent = turn;
    while (recent > 0 && role_of(recent - 1) == Role::tool) --recent;
    recent = std::max(recent - 1, 0);
    int question = recent;
    while (question > 0 && role_of(question) != Role::user) --question;
    std::vector<jinja::Value> context;
    if (question > 0 && role_of(0) == Role::system) context.push_back(script_.messages[0]);
    if (question < recent) context.push_back(script_.messages[question]);
    context.insert(context.end(), script_.messages.begin() + recent,
                   script_.messages.begin() + turn);
    return context;
  }

  std::string_view between(size_t begin, size_t end) const {
    return std::string_view(text_.bytes).substr(begin, end - begin);
  }

  std::optional<size_t> start_of(int turn, const std::vector<jinja::Value>& context) const {
    const std::optional<Text> prompt = renderer_.try_render(script_, context, true);
    if (!prompt) return std::nullopt;
    const size_t first = first_bytes_[turn];
    const auto last = std::find_if(prompt->marks.rbegin(), prompt->marks.rend(), Script::is_input);
    const bool has_words = last != prompt->marks.rend();
    if (std::ssize(context) < turn && (!has_words || script_.turn_of(*last) != turn - 1))
      return std::nullopt;
    if (!has_words) return markers_.prompt_size(text_.bytes, first, prompt->bytes);
    const std::vector<size_t>& ends = ends_[last->source];
    const auto beyond = std::ranges::upper_bound(ends, first);
    if (beyond == ends.begin()) return std::nullopt;
    return beyond[-1] + markers_.prompt_size(between(beyond[-1], text_.bytes.size()),
                                             first - beyond[-1],
                                             std::string_view(prompt->bytes).substr(last->end));
  }

  /// Gemma 4 writes an answer's calls, then their results, and only then the answer's own words.
  void add_spans(int turn, size_t begin, std::vector<jinja::Value> context,
                 std::vector<AnswerSpan>& spans) const {
    const jinja::Value& message = script_.messages[turn];
    context.push_back(message);
    const size_t end = end_of(turn, context, text_.bytes.size());
    const size_t result = turn + 1 < std::ssize(first_bytes_) ? first_bytes_[turn + 1] : end;
    if (result > begin && result < end) {
      jinja::Entries without_words = message.as_dict()->entries;
      for (auto& [key, value] : without_words) {
        if (key.as_text()->bytes == "content") value = jinja::Text();
      }
      context.back() = jinja::Value::dict(std::move(without_words));
      spans.push_back({begin, end_of(turn, context, result), turn});
      const auto words =
          std::find_if(first_after(result), text_.marks.end(), [&](const Mark& mark) {
            return script_.turn_of(mark) == turn && script_.sources[mark.source].key == "content";
          });
      begin = words != text_.marks.end() ? words->begin : end;
    }
    spans.push_back({begin, end, turn});
  }

  std::vector<Mark>::const_iterator first_after(size_t place) const {
    return std::ranges::upper_bound(text_.marks, place, {}, &Mark::end);
  }

  /// Where the model stops after the turn's last words before `limit`. A later turn may repeat a
  /// string of this one, such as a function's name. So the strings that count are those that the
  /// template writes for `context`, which ends with this turn.
  size_t end_of(int turn, const std::vector<jinja::Value>& context, size_t limit) const {
    const bool is_last = turn + 1 == std::ssize(first_bytes_);
    const std::optional<Text> shorter =
        is_last ? std::nullopt : renderer_.try_render(script_, context, false);
    const Text& answered = shorter ? *shorter : text_;
    for (const Mark& mark : answered.marks | std::views::reverse) {
      if (script_.turn_of(mark) != turn || ends_[mark.source].empty() ||
          script_.sources[mark.source].visible == 0)
        continue;
      const size_t count = std::ranges::count(answered.marks, mark.source, &Mark::source);
      const size_t end = ends_[mark.source][std::min(count, ends_[mark.source].size()) - 1];
      if (end > limit) continue;
      const auto other = std::find_if(first_after(end), text_.marks.end(), [&](const Mark& later) {
        return Script::is_input(later) && script_.turn_of(later) != turn;
      });
      const size_t next =
          other != text_.marks.end() ? std::max(other->begin, end) : text_.bytes.size();
      return end + markers_.closing_size(between(end, next),
                                         std::string_view(answered.bytes).substr(mark.end));
    }
    return first_bytes_[turn];
  }

  const Text& text_;
  const Script& script_;
  const ChatRenderer& renderer_;
  const TurnMarkers& markers_;
  std::vector<std::vector<size_t>> ends_;  ///< By source: where each of its marks ends.
  std::vector<size_t> first_bytes_;        ///< By turn; npos if nothing of it is written.
};

}  // namespace

std::vector<AnswerSpan> find_answer_spans(const Text& text, const Script& script,
                                          const ChatRenderer& renderer,
                                          const TurnMarkers& markers) {
  std::vector<AnswerSpan> found = renderer.template_for(script).marks_generation()
                                      ? generated_spans(text, script)
                                      : AnswerSearch(text, script, renderer, markers).spans();
  std::vector<AnswerSpan> spans;
  const auto add = [&](size_t begin, size_t end, int turn) {
    if (begin < end) spans.push_back({begin, end, turn});
  };
  for (auto [begin, end, turn] : found) {
    for (auto mark = std::ranges::upper_bound(text.marks, begin, {}, &Mark::end);
         mark != text.marks.end() && mark->begin < end; ++mark) {
      const int speaker = script.turn_of(*mark);
      if (speaker == Script::kNoTurn || speaker == turn) continue;
      const ChatTurn& other = script.conversation[speaker];
      if (other.role == Role::assistant && other.trained) continue;
      add(begin, mark->begin, turn);
      begin = mark->end;
    }
    add(begin, end, turn);
  }
  std::ranges::stable_sort(spans, {}, &AnswerSpan::begin);
  return spans;
}

}  // namespace bevatron
