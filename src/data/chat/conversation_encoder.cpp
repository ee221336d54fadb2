#include "data/chat/conversation_encoder.h"

#include <algorithm>

#include "base/text.h"
#include "data/chat/answer_spans.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

/// A tokenizer that finds the token in text gets it as text, because its rules for the space that
/// follows may depend on it. For another, a mark holds the token's place.
jinja::Text token_text(const Tokenizer& tokenizer, std::optional<int32_t> id, int32_t source) {
  if (!id) return {};
  std::string spelling = tokenizer.decode({&*id, 1});
  if (tokenizer.finds_in_text(*id)) return {std::move(spelling)};
  return jinja::Text::from_source(source == Script::kStartToken ? "<s>" : "</s>", source);
}

/// Where each token begins, and then where the last ends. Tokenizers add and drop spaces around
/// special tokens; with any other change to the text, there is no result.
std::optional<std::vector<std::pair<size_t, size_t>>> token_places(const Tokenizer& tokenizer,
                                                                   std::span<const int32_t> ids,
                                                                   std::string_view text) {
  std::vector<std::pair<size_t, size_t>> places;
  places.reserve(ids.size());
  size_t at = 0;
  for (const int32_t& id : ids) {
    const std::string bytes = tokenizer.decode({&id, 1});
    std::string_view token = bytes;
    if (!text.substr(at).starts_with(token)) {
      if (token.starts_with(' ') && text.substr(at).starts_with(token.substr(1))) {
        token.remove_prefix(1);
      } else {
        at = std::min(text.find_first_not_of(" \t\n", at), text.size());
        if (token.starts_with(' ')) token.remove_prefix(1);
        if (!text.substr(at).starts_with(token)) return std::nullopt;
      }
    }
    places.emplace_back(at, at + token.size());
    at += token.size();
  }
  if (!trimmed(text.substr(at)).empty()) return std::nullopt;
  return places;
}

/// By turn, whether the text holds any of its words; and the keys of which it holds none.
std::vector<bool> find_written(const jinja::Text& text, const Script& script,
                               std::set<std::string>* unwritten) {
  std::vector<bool> is_written(script.sources.size());
  for (const jinja::Mark& mark : text.marks) {
    if (Script::is_input(mark) && mark.begin < mark.end) is_written[mark.source] = true;
  }
  std::vector<bool> turns(script.messages.size());
  // The sources of one key of one turn are neighbours.
  for (size_t at = Script::kEndToken + 1; at < script.sources.size();) {
    const auto [turn, key, ignored] = script.sources[at];
    bool has_words = false;
    bool shows_words = false;
    for (;
         at < is_written.size() && script.sources[at].turn == turn && script.sources[at].key == key;
         ++at) {
      has_words = has_words || !script.sources[at].is_blank;
      shows_words = shows_words || (!script.sources[at].is_blank && is_written[at]);
    }
    if (shows_words && turn != Script::kNoTurn) turns[turn] = true;
    if (has_words && !shows_words && unwritten != nullptr) unwritten->emplace(key);
  }
  return turns;
}

void refuse_tools(const ChatTemplate& format, const Conversation& conversation,
                  const ChatVariables& variables) {
  const auto refuse = [&](std::string_view what) {
    fail("the {} format has no place for {}; give --sft-template a Jinja template that has one",
         format.name, what);
  };
  for (const Field& variable : variables) {
    if (variable.key == "tools" || variable.key == "documents") refuse("'" + variable.key + "'");
  }
  for (const ChatTurn& turn : conversation) {
    if (std::ranges::count(turn.others, "tool_calls", &Field::key) > 0) refuse("'tool_calls'");
    if (turn.role == Role::tool) refuse("a tool's turn");
  }
}

}  // namespace

struct ConversationEncoder::Parts {
  Parts(ChatTemplate given, const Tokenizer& words)
      : format(std::move(given)),
        tokenizer(words),
        bos(token_text(words, words.bos(), Script::kStartToken)),
        eos(token_text(words, words.eod(), Script::kEndToken)),
        renderer(format, bos, eos),
        markers(renderer, eos.bytes) {
    for (const auto& [kind, text] :
         split_pattern(format.jinja ? "" : std::string_view(format.end))) {
      end.append(kind == PatternPart::Kind::eos   ? eos
                 : kind == PatternPart::Kind::bos ? bos
                                                  : jinja::Text{std::string(text)});
    }
    if (format.jinja) end = markers.end() == eos.bytes ? eos : jinja::Text{markers.end()};
    const std::vector<int32_t> ids = ids_before(end, end.bytes.size());
    end_of_turn = ids.size() == 1 ? ids[0] : tokenizer.eod();
    if (ids.size() == 1 || format.jinja) return;
    fail(
        "the {} format ends an answer with {}, which is {} tokens of this tokenizer and not one. "
        R"(Give --sft-template another format, or a file with "end": "{{eos}}")",
        format.name, excerpt(format.end), ids.size());
  }

  /// The ids of the text's first `size` bytes.
  std::vector<int32_t> ids_before(const jinja::Text& text, size_t size) const {
    const std::string_view bytes = text.bytes;
    std::vector<int32_t> ids;
    size_t begin = 0;
    for (const auto& [first, last, source] : text.marks) {
      if (source != Script::kStartToken && source != Script::kEndToken) continue;
      if (first < begin || first == last || last > size) continue;
      tokenizer.encode(bytes.substr(begin, first - begin), ids);
      ids.push_back(source == Script::kEndToken ? tokenizer.eod() : tokenizer.bos().value());
      begin = last;
    }
    tokenizer.encode(bytes.substr(begin, size - begin), ids);
    return ids;
  }

  /// Under a model's template, the tokens that overlap a span, as in transformers. Under a pattern,
  /// all from the first by which the whole text's tokens part from the prompt's.
  std::vector<bool> tokens_in(std::span<const AnswerSpan> spans, const jinja::Text& text,
                              std::span<const int32_t> ids) const {
    std::vector<bool> trained(ids.size());
    const auto places = format.jinja ? token_places(tokenizer, ids, text.bytes) : std::nullopt;
    for (const AnswerSpan& span : spans) {
      size_t first = 0;
      size_t last = 0;
      if (places) {
        const auto count = [&](const auto& holds) {
          return std::ranges::partition_point(*places, holds) - places->begin();
        };
        first = count(
            [&](auto place) { return place.second <= span.begin && place.first < span.begin; });
        last = count([&](auto place) { return place.first < span.end; });
      } else {
        first = std::ranges::mismatch(ids, ids_before(text, span.begin)).in1 - ids.begin();
        last = span.end == text.bytes.size() ? ids.size() : ids_before(text, span.end).size();
      }
      for (size_t at = first; at < std::min(last, ids.size()); ++at) trained[at] = true;
    }
    return trained;
  }

  ChatTemplate format;
  const Tokenizer& tokenizer;
  jinja::Text bos;
  jinja::Text eos;
  ChatRenderer renderer;
  TurnMarkers markers;
  jinja::Text end;
  int32_t end_of_turn = 0;
};

ConversationEncoder::ConversationEncoder(ChatTemplate format, const Tokenizer& tokenizer) {
  if (!format.jinja) check_placeholders(format);
  parts_ = std::make_unique<const Parts>(std::move(format), tokenizer);
}

ConversationEncoder::~ConversationEncoder() = default;

MarkedText ConversationEncoder::encode(const Conversation& conversation,
                                       const ChatVariables& variables,
                                       std::set<std::string>* unwritten) const {
  const ChatTemplate& format = parts_->format;
  const ChatRenderer& renderer = parts_->renderer;
  if (!format.jinja) refuse_tools(format, conversation, variables);
  const Script script = renderer.script_of(conversation, variables);
  const jinja::Template& used = renderer.template_for(script);
  for (const Field& variable : variables) {
    if (unwritten != nullptr && !used.mentions(variable.key)) unwritten->insert(variable.key);
  }
  jinja::Text text = renderer.render(script, script.messages, false);
  const std::vector<bool> is_written = find_written(text, script, unwritten);

  std::vector<AnswerSpan> spans = find_answer_spans(text, script, renderer, parts_->markers);
  const auto is_blank = [&](const AnswerSpan& span) { return !is_written[span.turn]; };
  std::erase_if(spans, [&](const AnswerSpan& span) { return !conversation[span.turn].trained; });
  const bool is_publishers_choice = format.jinja && used.marks_generation();
  if (!is_publishers_choice || std::ranges::all_of(spans, is_blank)) std::erase_if(spans, is_blank);
  if (format.adds_end.value_or(false) && !spans.empty() &&
      spans.back().turn + 1 == std::ssize(conversation)) {
    text.append(parts_->end);
    spans.back().end = text.bytes.size();
  }
  MarkedText marked{ids_of(text)};
  marked.trained = parts_->tokens_in(spans, text, marked.ids);
  return marked;
}

std::vector<int32_t> ConversationEncoder::encode_prompt(const Conversation& conversation) const {
  return ids_of(text_of(conversation, true));
}

jinja::Text ConversationEncoder::text_of(const Conversation& conversation, bool prompts) const {
  const Script script = parts_->renderer.script_of(conversation);
  return parts_->renderer.render(script, script.messages, prompts);
}

std::vector<int32_t> ConversationEncoder::ids_of(const jinja::Text& text) const {
  return parts_->ids_before(text, text.bytes.size());
}

std::pair<jinja::Text, jinja::Text> ConversationEncoder::around_answer() const {
  const Conversation sample{{Role::user, "Where?"}, {Role::assistant, "North."}};
  const Script script = parts_->renderer.script_of(sample);
  const jinja::Text text = parts_->renderer.render(script, script.messages, false);
  const auto spans = find_answer_spans(text, script, parts_->renderer, parts_->markers);
  const size_t own = text.bytes.rfind(sample[1].content);
  if (spans.empty() || own == std::string::npos || own < spans.front().begin) {
    fail("the chat template {} writes no answer; choose another with --sft-template",
         parts_->format.name);
  }
  const size_t after = own + sample[1].content.size();
  const size_t end = std::min(text.bytes.find(parts_->end.bytes, after), spans.back().end);
  return {text.slice(spans.front().begin, own), text.slice(after, std::max(end, after))};
}

int32_t ConversationEncoder::end_of_turn() const { return parts_->end_of_turn; }

bool ConversationEncoder::ends_last_answer() const {
  return !parts_->format.jinja || parts_->markers.ends_last_answer();
}

const Tokenizer& ConversationEncoder::tokenizer() const { return parts_->tokenizer; }

}  // namespace bevatron
