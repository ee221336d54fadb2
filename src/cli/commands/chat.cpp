#include <poll.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cstdio>

#include "base/json.h"
#include "base/random.h"
#include "base/standard_output.h"
#include "base/text.h"
#include "cli/commands/commands.h"
#include "cli/engine_ranks.h"
#include "config/serving_settings.h"
#include "data/tokenizers/spelling.h"
#include "infer/detokenizer.h"

namespace bevatron {
namespace {

/// The user's messages, from standard input. A line that ends with a backslash goes on.
class TypedMessages {
 public:
  /// `meanwhile` is called every few seconds while nothing comes.
  explicit TypedMessages(std::function<void()> meanwhile) : meanwhile_(std::move(meanwhile)) {}

  bool is_interactive() const { return is_interactive_; }

  std::optional<std::string> next() {
    if (is_interactive_) std::fputs("\n> ", stderr);
    std::optional<std::string> message = next_line();
    while (message && message->ends_with('\\')) {
      message->pop_back();
      if (const auto more = next_line()) *message += '\n' + *more;
    }
    return message;
  }

 private:
  std::optional<std::string> next_line() {
    while (!has_ended_ && text_.find('\n') == text_.npos) read_more();
    if (text_.empty()) return std::nullopt;
    std::string line = text_.substr(0, text_.find('\n'));
    text_.erase(0, line.size() + 1);
    return line;
  }

  void read_more() {
    constexpr int kPatienceMilliseconds = 5000;
    constexpr size_t kMaxLineBytes = 16 << 20;
    if (text_.size() > kMaxLineBytes) fail("a line of standard input is longer than 16 MiB");
    for (pollfd input{STDIN_FILENO, POLLIN, 0}; ::poll(&input, 1, kPatienceMilliseconds) == 0;)
      meanwhile_();
    std::array<char, 1 << 16> block{};
    const ssize_t count = ::read(STDIN_FILENO, block.data(), block.size());
    if (count < 0 && errno == EINTR) return;
    if (count < 0) fail("cannot read standard input: {}", system_message(errno));
    has_ended_ = count == 0;
    decoder_.decode({block.data(), static_cast<size_t>(count)}, has_ended_, text_);
  }

  std::function<void()> meanwhile_;
  bool is_interactive_ = ::isatty(STDIN_FILENO) != 0;
  TextDecoder decoder_{"standard input"};
  std::string text_;
  bool has_ended_ = false;
};

/// Without the characters by which a model's words could drive the terminal.
std::string without_controls(std::string_view text) {
  std::string plain;
  while (!text.empty()) {
    const auto [code, size] = first_character(text);
    if (code == '\n' || code == '\t' || (code >= ' ' && code < 0x7F) || code > 0x9F)
      plain += text.substr(0, size);
    text.remove_prefix(size);
  }
  return plain;
}

/// Each turn sends the whole conversation, and the engine takes over what its cache has of it.
class ChatSession {
 public:
  ChatSession(const ChatConfig& config, Engine& engine, const Log& log)
      : config_(config), engine_(engine), log_(log), said_(config.opening) {}

  void forget() {
    said_ = config_.opening;
    turns_ = 0;
  }

  /// A UsageError leaves the conversation as it was.
  void answer(std::string message) {
    TextRequest asked = said_;
    asked.conversation.push_back({Role::user, std::move(message)});
    if (turns_ > 0) asked.seed = RandomKey{config_.opening.seed}.with(turns_).value;
    TokenRequest request = encode_what_fits(asked);
    asked.conversation.push_back({Role::assistant, write_answer(std::move(request))});
    said_ = std::move(asked);
    ++turns_;
  }

 private:
  /// Drops the oldest exchanges until the answer has some room.
  TokenRequest encode_what_fits(TextRequest& asked) const {
    const int64_t context = engine_.batcher().context();
    const int64_t room = std::min(asked.max_tokens, context / 4);
    const int64_t opening = std::ssize(config_.opening.conversation);
    Conversation& turns = asked.conversation;
    TokenRequest request = engine_.encode(asked);
    int64_t dropped = 0;
    for (; std::ssize(request.prompt) + room > context && std::ssize(turns) > opening + 1;
         ++dropped) {
      turns.erase(turns.begin() + opening, turns.begin() + opening + 2);
      request = engine_.encode(asked);
    }
    engine_.batcher().check(request, "the message");
    if (dropped > 0) {
      log_.warn("the model sees only {} tokens, so it forgets the {} oldest of the exchanges",
                context, dropped);
    }
    request.max_tokens = std::min(request.max_tokens, context);
    return request;
  }

  std::string write_answer(TokenRequest request) const {
    const size_t prompt_tokens = request.prompt.size();
    Detokenizer detokenizer(engine_.tokenizer());
    std::string text;
    std::vector<int32_t> ids;
    const auto write = [&](const std::string& piece) {
      text += piece;
      if (!config_.json) print_result(shows_on_terminal_ ? without_controls(piece) : piece);
    };
    engine_.batcher().submit(std::move(request));
    SequenceEvent last;
    while (last.finish == Finish::not_yet) {
      for (SequenceEvent& event : engine_.batcher().step()) {
        if (event.finish == Finish::failed) fail("{}", event.error);
        if (event.token) ids.push_back(event.token->id);
        if (event.token && event.finish != Finish::stop) write(detokenizer.add(ids.back()));
        last = std::move(event);
      }
    }
    write(detokenizer.finish());
    if (config_.json) {
      print_result(json_text({{"text", text},
                              {"token_ids", ids},
                              {"prompt_tokens", prompt_tokens},
                              {"cached_tokens", last.cached_tokens}}));
    }
    print_result("\n");
    if (last.finish == Finish::context) log_.warn("the answer ends here, with the model's context");
    return text;
  }

  const ChatConfig& config_;
  Engine& engine_;
  const Log& log_;
  TextRequest said_;
  int64_t turns_ = 0;
  bool shows_on_terminal_ = ::isatty(STDOUT_FILENO) != 0;
};

void converse(const ChatConfig& config, Engine& engine, const Log& log) {
  // An idle step tells the other ranks that this one is still there.
  TypedMessages messages([&] { engine.batcher().step(); });
  if (messages.is_interactive())
    log.info("/clear starts anew, and /exit or Ctrl-D ends. A line that ends with \\ goes on.");
  ChatSession session(config, engine, log);
  while (std::optional<std::string> message = messages.next()) {
    const std::string_view word = trimmed(*message);
    if (word == "/exit") return;
    if (word == "/clear") session.forget();
    if (word == "/clear" || word.empty()) continue;
    try {
      session.answer(*std::move(message));
    } catch (const UsageError& error) {
      if (!messages.is_interactive()) throw;
      log.warn("{}", error.what());
    }
  }
}

}  // namespace

int run_chat(const Flags& flags) {
  const Log log = leader_log(flags, Log::diagnostics());
  const ChatConfig config = chat_config(flags, log);
  return run_with_engine(flags, config.engine, log, [&](Engine& engine, Backend&, auto& load) {
    load();
    converse(config, engine, log);
    return 0;
  });
}

}  // namespace bevatron
