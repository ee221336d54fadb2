#include "data/chat/conversation_encoder.h"

#include <algorithm>

#include "base/text.h"
#include "data/chat/text_tokens.h"

namespace bevatron {
namespace {

/// Less than this may be lost of a content without a word: a template may rewrite its <think> tags.
constexpr size_t kTagBytes = 16;

/// By turn, whether the text holds any of its words. `unwritten` gets the keys that it leaves out.
std::vector<bool> find_written(const jinja::Text& text, const Script& script,
                               std::set<std::string>* unwritten) {
  const std::vector<Script::Source>& sources = script.sources;
  std::vector<size_t> shown(sources.size());
  for (const jinja::Mark& mark : text.marks) {
    if (!Script::is_input(mark)) continue;
    shown[mark.source] += Script::visible_bytes(
        std::string_view(text.bytes).substr(mark.begin, mark.end - mark.begin));
  }
  std::vector<bool> turns(script.messages.size());
  for (size_t at = Script::kEndToken + 1; at < sources.size();) {
    const Script::Source& first = sources[at];
    size_t given = 0;
    size_t written = 0;
    const size_t start = at;
    for (; at < sources.size() && sources[at].group == first.group; ++at) {
      given += sources[at].visible;
      written += std::min(shown[at], sources[at].visible);
    }
    if (written > 0 && first.turn != Script::kNoTurn) turns[first.turn] = true;
    if (unwritten == nullptr || given == 0) continue;
    if (written == 0) {
      unwritten->emplace(first.key);
    } else if (at == start + 1 && written + kTagBytes < given) {
      unwritten->insert(fmt::format("{} (in part)", first.key));
    }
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
        markers(format.jinja ? TurnMarkers(renderer, words, eos.bytes) : TurnMarkers()),
        end(!format.jinja                ? filled(format.end)
            : markers.end() == eos.bytes ? eos
                                         : jinja::Text{markers.end()}) {
    const std::vector<int32_t> ids = tokenize_text(tokenizer, end);
    end_of_turn = ids.size() == 1 ? ids[0] : tokenizer.eod();
    if (ids.size() == 1 || format.jinja) return;
    fail(
        "the {} format ends an answer with {}, which is {} tokens of this tokenizer and not one. "
        R"(Give --sft-template another format, or a file with "end": "{{eos}}")",
        format.name, excerpt(format.end), ids.size());
  }

  jinja::Text filled(std::string_view pattern, std::string_view content = {}) const {
    using Kind = PatternPart::Kind;
    jinja::Text result;
    for (const PatternPart& part : split_pattern(pattern)) {
      if (part.kind == Kind::bos || part.kind == Kind::eos) {
        result.append(part.kind == Kind::bos ? bos : eos);
      } else {
        result.bytes += part.kind == Kind::text ? part.text : content;
      }
    }
    return result;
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
  const TokenizedText whole{parts_->tokenizer, text, marked.ids};
  auto trained = format.jinja ? whole.overlapping(spans) : std::nullopt;
  marked.trained =
      trained ? *std::move(trained) : whole.after_prompts(spans, parts_->end_of_turn, parts_->end);
  return marked;
}

std::vector<int32_t> ConversationEncoder::encode_prompt(const Conversation& conversation,
                                                        const ChatVariables& variables) const {
  return ids_of(text_of(conversation, true, variables));
}

jinja::Text ConversationEncoder::text_of(const Conversation& conversation, bool prompts,
                                         const ChatVariables& variables) const {
  const Script script = parts_->renderer.script_of(conversation, variables);
  jinja::Text text = parts_->renderer.render(script, script.messages, prompts);
  const std::vector<bool> is_written = find_written(text, script, nullptr);
  if (!conversation.empty() && conversation[0].role == Role::system && !is_written[0] &&
      Script::visible_bytes(conversation[0].content) > 0) {
    fail("the chat template {} has no place for a system message; put its words into the prompt",
         parts_->format.name);
  }
  return text;
}

std::vector<int32_t> ConversationEncoder::ids_of(const jinja::Text& text) const {
  return tokenize_text(parts_->tokenizer, text);
}

std::vector<int32_t> ConversationEncoder::encode_answer(std::string_view answer) const {
  if (!parts_->format.jinja) return ids_of(parts_->filled(parts_->format.assistant, answer));
  const MarkedText exchange = encode({{Role::user, "?"}, {Role::assistant, std::string(answer)}});
  std::vector<int32_t> ids;
  for (size_t at = 0; at < exchange.ids.size(); ++at) {
    if (exchange.trained[at]) ids.push_back(exchange.ids[at]);
  }
  const auto end = std::find(ids.rbegin(), ids.rend(), end_of_turn());
  if (end != ids.rend()) ids.erase(end.base() - 1, ids.end());
  return ids;
}

int32_t ConversationEncoder::end_of_turn() const { return parts_->end_of_turn; }

bool ConversationEncoder::ends_last_answer() const {
  return !parts_->format.jinja || parts_->markers.ends_last_answer();
}

const Tokenizer& ConversationEncoder::tokenizer() const { return parts_->tokenizer; }

}  // namespace bevatron
