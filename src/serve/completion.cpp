#include "serve/completion.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <ctime>

#include "base/random.h"
#include "data/tokenizers/spelling.h"
#include "serve/api_error.h"

namespace bevatron::serve {
namespace {

/// As OpenAI spells a token: its text, or its bytes where they are part of a character.
std::string token_name(const std::string& bytes) {
  std::string_view rest = bytes;
  while (!rest.empty() && first_character(rest).code_point >= 0)
    rest.remove_prefix(first_character(rest).size);
  if (rest.empty()) return bytes;
  std::string name = "bytes:";
  for (const char byte : bytes) name += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return name;
}

/// JSON has no infinity.
double shown_logprob(float logprob) { return std::max(logprob, -9999.0F); }

OrderedJson completion_logprobs(std::span<const ShownToken> tokens, const Tokenizer& tokenizer) {
  const auto name = [&](int32_t id) { return token_name(tokenizer.decode({&id, 1})); };
  OrderedJson names = OrderedJson::array();
  OrderedJson scores = names;
  OrderedJson likeliest = names;
  OrderedJson offsets = names;
  for (const auto& [token, has_score, offset] : tokens) {
    names.push_back(name(token.id));
    offsets.push_back(offset);
    scores.push_back(has_score ? OrderedJson(shown_logprob(token.logprob)) : nullptr);
    OrderedJson& top = likeliest.emplace_back(nullptr);
    if (!has_score) continue;
    // Of ids with one name, the likeliest stays.
    for (const auto& [id, logprob] : token.alternatives)
      top.emplace(name(id), shown_logprob(logprob));
    top.emplace(name(token.id), shown_logprob(token.logprob));
  }
  return {{"tokens", std::move(names)},
          {"token_logprobs", std::move(scores)},
          {"top_logprobs", std::move(likeliest)},
          {"text_offset", std::move(offsets)}};
}

OrderedJson chat_logprobs(std::span<const ShownToken> tokens, const Tokenizer& tokenizer) {
  const auto entry = [&](int32_t id, float logprob) {
    const std::string bytes = tokenizer.decode({&id, 1});
    return OrderedJson{{"token", token_name(bytes)},
                       {"logprob", shown_logprob(logprob)},
                       {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  };
  OrderedJson content = OrderedJson::array();
  for (const ShownToken& shown : tokens) {
    OrderedJson top = OrderedJson::array();
    for (const auto& [id, logprob] : shown.token.alternatives) top.push_back(entry(id, logprob));
    content.emplace_back(entry(shown.token.id, shown.token.logprob))["top_logprobs"] =
        std::move(top);
  }
  return {{"content", std::move(content)}};
}

/// Mistral's templates want nine letters or digits.
std::string call_id(RandomKey key) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz0123456789";
  std::string id(9, ' ');
  for (uint32_t at = 0; char& letter : id)
    letter = kLetters[random_bits(key, at++) % kLetters.size()];
  return id;
}

std::string event_of(std::string_view data) { return fmt::format("data: {}\n\n", data); }
std::string compact(const OrderedJson& json) { return json_text(json, JsonSpacing::none); }

}  // namespace

Completion::Completion(ApiRequest request, std::vector<TokenRequest> sequences,
                       std::unique_ptr<Dispatcher::Ticket> ticket, Setting setting)
    : request_(std::move(request)),
      ticket_(std::move(ticket)),
      setting_(std::move(setting)),
      created_(std::time(nullptr)) {
  request_.chat = {};
  for (size_t index = 0; index < sequences.size(); ++index) {
    choices_.emplace_back(request_, setting_.tokenizer, index, sequences[index].prompt);
    if (index % request_.choices == 0) prompt_tokens_ += std::ssize(sequences[index].prompt);
  }
  ticket_->submit(std::move(sequences));
}

bool Completion::has_ended() const { return std::ranges::all_of(choices_, &Choice::has_ended); }

void Completion::advance() {
  constexpr std::chrono::milliseconds kBetweenLooks(100);
  std::vector<Dispatcher::Event> events;
  while (events.empty()) {
    if (setting_.client_left()) throw ApiError(400, "the client has closed its connection");
    events = ticket_->wait(kBetweenLooks);
  }
  for (auto& [index, event] : events) {
    Choice& choice = choices_[index];
    const bool goes_on = !choice.has_ended() && event.finish == Finish::not_yet;
    choice.add(std::move(event));
    if (goes_on && choice.has_ended()) ticket_->cancel(index);
  }
  if (has_ended()) ticket_.reset();  // A client that has its answer may at once ask again.
}

std::string Completion::whole() {
  while (!has_ended()) advance();
  OrderedJson choices = OrderedJson::array();
  for (size_t index = 0; index < choices_.size(); ++index)
    choices.push_back(choice_json(index, choices_[index].take_news()));
  OrderedJson answer = envelope(std::move(choices));
  answer["usage"] = usage_json();
  return compact(answer);
}

std::string Completion::next_events() {
  std::string events;
  if (!std::exchange(has_streamed_, true) && chats()) {
    for (size_t index = 0; index < choices_.size(); ++index) {
      OrderedJson opening = choice_json(index, {});
      opening["delta"] = {{"role", "assistant"}, {"content", ""}};
      events += event_of(compact(envelope(OrderedJson::array({opening}))));
    }
  }
  try {
    while (events.empty() && !is_sent_) {
      advance();
      events = events_of_news();
    }
  } catch (const ApiError& error) {
    is_sent_ = true;
    ticket_.reset();
    return event_of(error.json());
  }
  return events;
}

std::string Completion::events_of_news() {
  std::string events;
  for (size_t index = 0; index < choices_.size(); ++index) {
    if (const ChoiceNews news = choices_[index].take_news(); !news.empty())
      events += event_of(compact(envelope(OrderedJson::array({choice_json(index, news)}))));
  }
  is_sent_ = has_ended();
  if (!is_sent_) return events;
  if (request_.streams_usage) {
    OrderedJson last = envelope(OrderedJson::array());
    last["usage"] = usage_json();
    events += event_of(compact(last));
  }
  return events + event_of("[DONE]");
}

OrderedJson Completion::envelope(OrderedJson choices) const {
  const char* chat_object = request_.streams ? "chat.completion.chunk" : "chat.completion";
  return {{"id", fmt::format("{}cmpl-{:016x}", chats() ? "chat" : "", setting_.number)},
          {"object", chats() ? chat_object : "text_completion"},
          {"created", created_},
          {"model", setting_.model},
          {"choices", std::move(choices)}};
}

OrderedJson Completion::choice_json(size_t index, const ChoiceNews& news) const {
  OrderedJson choice{{"index", index}};
  if (chats()) {
    choice[request_.streams ? "delta" : "message"] = message_json(index, news);
  } else {
    choice["text"] = news.text;
  }
  choice["logprobs"] = nullptr;
  if (request_.alternatives) {
    choice["logprobs"] =
        (chats() ? chat_logprobs : completion_logprobs)(news.tokens, setting_.tokenizer);
  }
  choice["finish_reason"] = news.finish.empty() ? nullptr : OrderedJson(news.finish);
  return choice;
}

OrderedJson Completion::message_json(size_t index, const ChoiceNews& news) const {
  OrderedJson message = OrderedJson::object();
  if (!request_.streams) message = {{"role", "assistant"}, {"content", nullptr}};
  if (!news.text.empty() || (!request_.streams && news.calls.empty()))
    message["content"] = news.text;
  for (size_t at = 0; at < news.calls.size(); ++at) {
    const auto& [name, arguments] = news.calls[at];
    OrderedJson call{{"id", call_id(RandomKey{setting_.number}.with(index).with(at))},
                     {"type", "function"},
                     {"function", {{"name", name}, {"arguments", arguments}}}};
    if (request_.streams) call["index"] = at;
    message["tool_calls"].push_back(std::move(call));
  }
  return message;
}

OrderedJson Completion::usage_json() const {
  int64_t generated = 0;
  for (const Choice& choice : choices_) generated += choice.generated_tokens();
  return {{"prompt_tokens", prompt_tokens_},
          {"completion_tokens", generated},
          {"total_tokens", prompt_tokens_ + generated}};
}

}  // namespace bevatron::serve
