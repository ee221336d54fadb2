#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "data/chat/conversation.h"
#include "infer/request.h"

namespace bevatron::serve {

enum class Endpoint { completions, chat };

/// A text, or its ids.
using Prompt = std::variant<std::string, std::vector<int32_t>>;

struct ChatInput {
  Conversation conversation;  ///< With a marker for each image.
  ChatVariables variables;
  std::vector<std::string> images;  ///< The bytes of their files.
};

/// A request's body, checked as far as that needs no model.
struct ApiRequest {
  static constexpr int64_t kMaxSequences = 256;  ///< Prompts times `n`.

  Endpoint endpoint = Endpoint::completions;
  std::string model;
  std::vector<Prompt> prompts;
  ChatInput chat;
  std::vector<Field> tools;  ///< Those that the answer may call.
  bool parallel_calls = true;

  std::optional<int64_t> max_tokens;
  Sampling sampling;
  std::optional<uint64_t> seed;
  int64_t choices = 1;  ///< For each prompt.
  std::vector<std::string> stops;
  bool ignores_end = false;

  bool echoes = false;
  std::optional<int64_t> alternatives;  ///< Present where log-probabilities are wanted.
  bool streams = false;
  bool streams_usage = false;
};

/// Throws an ApiError. Every key is honoured, is known to change nothing, or is refused.
ApiRequest read_api_request(std::string_view body, Endpoint endpoint);

/// Reads OpenAI's `messages`. It opens no file and no URL: an image must be a data: URL.
void read_api_messages(Field messages, ChatInput& chat);

}  // namespace bevatron::serve
