#include "cli/live_retrieval.h"

#include <nlohmann/json.hpp>

#include <fmt/format.h>

#include <bit>

#include "base/json.h"
#include "config/model_settings.h"
#include "config/retrieval_settings.h"
#include "data/questions/question_encoder.h"

namespace bevatron {
namespace {

/// A chunk of tokens may begin or end inside a character.
std::string without_split_characters(std::string text) {
  const auto continues = [](char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; };
  text.erase(text.begin(), std::ranges::find_if_not(text, continues));
  const auto last = std::find_if_not(text.rbegin(), text.rend(), continues);
  const int64_t bytes = last - text.rbegin() + 1;
  if (last != text.rend() && std::countl_one(static_cast<uint8_t>(*last)) > bytes) {
    text.resize(text.size() - bytes);
  }
  return text;
}

}  // namespace

LiveRetrieval::LiveRetrieval(const Flags& flags, const GenerateConfig& config,
                             const Tokenizer& tokenizer, Backend& backend, const Log& log)
    : flags_(flags),
      config_(config),
      tokenizer_(tokenizer),
      retro_(config.engine.model.retro.value_or(RetroConfig{})) {
  const bool attends = reads_neighbours(config.engine.model);
  const bool wants_passages = flags.has("--task") && !flags.has("--prompt-input") &&
                              question_style(flags.text("--task")) != QuestionStyle::whole_prompt;
  if (attends || wants_passages) {
    retriever_ = open_retriever(flags, tokenizer, backend, log);
  } else if (flags.has("--retro-project-dir")) {
    log.info(
        "nothing is retrieved: the model reads no neighbours, and no --task asks for passages");
  }
  if (!attends) return;
  if (!retriever_) {
    fail<UsageError>(
        "the model attends to retrieved neighbours; name their database with --retro-project-dir, "
        "or do without them with --retro-attention-gate 0");
  }
  if (retriever_->chunk_length() != retro_.chunk_length) {
    fail<UsageError>(
        "the model has chunks of {0} tokens, but the database in {1} has {2}; give "
        "--retro-gpt-chunk-length {2}, or build another",
        retro_.chunk_length, flags.text("--retro-project-dir"), retriever_->chunk_length());
  }
  reading_.emplace(retro_, [this](std::span<const int32_t> chunk) {
    std::vector<int32_t> tokens;
    for (const Passage& passage : search(chunk, retro_.neighbours, false)) {
      tokens.insert(tokens.end(), passage.tokens.begin(), passage.tokens.end());
    }
    return tokens;
  });
}

const std::vector<Passage>& LiveRetrieval::search(std::span<const int32_t> query, int64_t count,
                                                  bool for_prompt) {
  searches_.push_back(
      {text_of(query), for_prompt, retriever_->retrieve(query, count, retro_.retrieved_chunks)});
  return searches_.back().passages;
}

/// The end tokens that fill a chunk become one line break.
std::string LiveRetrieval::text_of(std::span<const int32_t> tokens) const {
  std::string text;
  for (size_t at = 0; at < tokens.size(); ++at) {
    if (tokens[at] == tokenizer_.eod()) continue;
    if (!text.empty() && tokens[at - 1] == tokenizer_.eod()) text += '\n';
    text += tokenizer_.decode(tokens.subspan(at, 1));
  }
  return without_split_characters(std::move(text));
}

std::vector<int32_t> LiveRetrieval::question_prompt() {
  const QuestionStyle style = question_style(flags_.text("--task"));
  Question question{config_.request.conversation.back().content};
  if (retriever_ && !flags_.has("--prompt-input") && style != QuestionStyle::whole_prompt) {
    std::vector<int32_t> query;
    tokenizer_.encode(config_.request.conversation.back().content, query);
    for (const Passage& passage : search(query, flags_.integer("--ft_neighbours").value(), true)) {
      if (passage.chunk >= 0) question.passages.push_back({.text = text_of(passage.tokens)});
    }
  }
  // In training, a record without a passage has an empty one.
  if (question.passages.empty())
    question.passages.push_back({.text = flags_.text("--prompt-input")});
  ChatTemplate format = config_.engine.chat_template.value();
  if (flags_.has("--system-prompt")) format.default_system = flags_.text("--system-prompt");
  const int64_t context = longest_sequence(config_.engine.model);
  return QuestionEncoder(format, tokenizer_)
      .prompt(question, style, context - std::min(config_.request.max_tokens, context / 2));
}

std::string LiveRetrieval::as_text() const {
  std::string text;
  for (const Search& search : searches_) {
    text +=
        fmt::format("\nretrieved for {} {}:\n", search.for_prompt ? "the question" : "the chunk",
                    json_quoted(search.query));
    for (const Passage& passage : search.passages) {
      if (passage.chunk < 0) continue;
      text += fmt::format("  {}, document {}, distance {:.3f}: {}\n",
                          passage.corpus.filename().string(), passage.document, passage.distance,
                          json_quoted(text_of(passage.tokens)));
    }
  }
  return text;
}

void LiveRetrieval::add_passages(OrderedJson& result) const {
  if (searches_.empty()) return;
  OrderedJson& items = result["passages"] = OrderedJson::array();
  for (const Search& search : searches_) {
    for (const Passage& passage : search.passages) {
      if (passage.chunk < 0) continue;
      items.push_back({{"query", search.query},
                       {"used_in", search.for_prompt ? "prompt" : "encoder"},
                       {"text", text_of(passage.tokens)},
                       {"corpus", passage.corpus.string()},
                       {"document", passage.document},
                       {"chunk", passage.chunk},
                       {"distance", passage.distance}});
    }
  }
}

}  // namespace bevatron
