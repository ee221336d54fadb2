#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "base/json.h"
#include "serve/choice.h"
#include "serve/dispatcher.h"

namespace bevatron::serve {

/// A running request, whose answer it writes in OpenAI's form.
class Completion {
 public:
  struct Setting {
    const Tokenizer& tokenizer;
    std::string model;
    uint64_t number = 0;  ///< From which its ids are made.
    std::function<bool()> client_left;
  };

  /// Submits `sequences`, which answer `request`.
  Completion(ApiRequest request, std::vector<TokenRequest> sequences,
             std::unique_ptr<Dispatcher::Ticket> ticket, Setting setting);

  /// Waits for all of it. Throws an ApiError.
  std::string whole();
  /// Waits for the next server-sent events, and gives none after the last. An error is an event.
  std::string next_events();

 private:
  /// Waits for any event.
  void advance();
  bool has_ended() const;
  bool chats() const { return request_.endpoint == Endpoint::chat; }

  OrderedJson envelope(OrderedJson choices) const;
  OrderedJson choice_json(size_t index, const ChoiceNews& news) const;
  OrderedJson message_json(size_t index, const ChoiceNews& news) const;
  OrderedJson usage_json() const;
  std::string events_of_news();

  ApiRequest request_;
  std::unique_ptr<Dispatcher::Ticket> ticket_;
  Setting setting_;
  int64_t created_;
  int64_t prompt_tokens_ = 0;
  std::deque<Choice> choices_;
  bool has_streamed_ = false;
  bool is_sent_ = false;
};

}  // namespace bevatron::serve
