#include "serve/api_request.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>

#include "base/json.h"
#include "base/numbers.h"
#include "base/text.h"
#include "serve/api_error.h"

namespace bevatron::serve {
namespace {

constexpr int64_t kMaxValues = 1 << 20;
constexpr int64_t kMaxAlternatives = 20;
constexpr size_t kMaxStops = 32;
constexpr size_t kMaxStopBytes = 256;
constexpr size_t kMaxBiases = 4096;
constexpr size_t kMaxTools = 256;

constexpr std::string_view kKeysWithoutEffect[] = {
    "user",  "metadata",         "service_tier",           "safety_identifier",
    "store", "prompt_cache_key", "prompt_cache_retention", "prediction"};

/// Parsed values take fifty times their text, so those of a request are counted first.
void count_values(std::string_view json, int64_t& values) {
  while (!json.empty()) {
    if ((json[0] == ',' || json[0] == '[' || json[0] == ':') && ++values > kMaxValues)
      fail("it has more than {} values; send several requests", format_count(kMaxValues));
    json.remove_prefix(first_lexeme_size(json));
  }
}

/// A call's arguments are JSON within a string, which is parsed for many templates.
void count_arguments(const Field& field, int64_t& values) {
  if (field.key == "arguments") count_values(field.text, values);
  for (const Field& item : field.items) count_arguments(item, values);
}

Field parse_body(std::string_view body) {
  try {
    int64_t values = 0;
    count_values(body, values);
    Field root = parse_field(body);
    count_arguments(root, values);
    // Records may have NaN and other words that JSON lacks.
    if (!Json::accept(body)) fail("it is not valid JSON");
    if (!root.is_object()) fail("it must be a JSON object");
    return root;
  } catch (const Error& error) {
    throw ApiError(400, fmt::format("the body cannot be read: {}", error.what()));
  }
}

double number_between(const Field& field, double low, double high) {
  double value = NAN;
  if (field.kind == Field::Kind::number)
    std::from_chars(field.text.data(), field.text.data() + field.text.size(), value);
  if (value >= low && value <= high) return value;
  fail("{} is no number from {} to {}", excerpt(field.text), low, high);
}

int64_t whole_between(const Field& field, int64_t low, int64_t high) {
  const double value = number_between(field, static_cast<double>(low), static_cast<double>(high));
  if (value != std::floor(value)) fail("{} is no whole number", excerpt(field.text));
  return static_cast<int64_t>(value);
}

bool truth_of(const Field& field) {
  if (field.kind != Field::Kind::truth) fail("it must be true or false");
  return field.text == "true";
}

std::string string_of(Field& field) {
  if (field.kind != Field::Kind::string) fail("it must be a string");
  return std::move(field.text);
}

std::vector<Field>& members_of(Field& field) {
  if (!field.is_object()) fail("it must be an object");
  std::erase_if(field.items, [](const Field& member) { return member.kind == Field::Kind::null; });
  return field.items;
}

uint64_t seed_of(const Field& field) {
  const bool is_negative = field.text.starts_with('-');
  const char* end = field.text.data() + field.text.size();
  uint64_t size = 0;
  const auto read = std::from_chars(field.text.data() + (is_negative ? 1 : 0), end, size);
  if (field.kind != Field::Kind::number || read.ptr != end || read.ec != std::errc())
    fail("{} is no whole number of 64 bits", excerpt(field.text));
  return is_negative ? 0 - size : size;
}

Prompt prompt_of(Field& field) {
  if (field.kind == Field::Kind::string) return std::move(field.text);
  if (field.items.empty() || !field.is_list())
    fail("it must be a string, a list of token ids, or a list of either, and no list may be empty");
  std::vector<int32_t> ids;
  ids.reserve(field.items.size());
  for (const Field& id : field.items)
    ids.push_back(static_cast<int32_t>(whole_between(id, 0, INT32_MAX)));
  return ids;
}

class RequestReader {
 public:
  explicit RequestReader(Endpoint endpoint) : request_{.endpoint = endpoint} {}

  ApiRequest read(Field root) && {
    const bool chats = request_.endpoint == Endpoint::chat;
    for (Field& member : members_of(root)) {
      const std::string key = member.key;
      try {
        if (!seen_.insert(key).second) fail("it is given twice; keep one");
        if (read_sampling(member) || read_output(member)) continue;
        if (chats ? read_chat(member) : read_completion(member)) continue;
        if (std::ranges::count(kKeysWithoutEffect, key) == 0)
          fail("this server does not support it here; remove it");
      } catch (const Error& error) {
        throw ApiError(400, fmt::format("{}: {}", excerpt(key), error.what()), key);
      }
    }
    const char* input = chats ? "messages" : "prompt";
    expect(seen_.contains(input), input, "it is missing; add it");
    settle();
    return std::move(request_);
  }

 private:
  static void expect(bool holds, const char* key, std::string_view otherwise) {
    if (!holds) throw ApiError(400, fmt::format("'{}': {}", key, otherwise), key);
  }

  void settle() {
    expect(std::ssize(request_.prompts) * request_.choices <= ApiRequest::kMaxSequences, "prompt",
           fmt::format("its prompts times 'n' are more than {}; send several requests",
                       ApiRequest::kMaxSequences));
    expect(best_of_.value_or(request_.choices) == request_.choices, "best_of",
           "this server returns all that it generates; remove it, or make it equal to 'n'");
    expect(request_.alternatives || top_logprobs_ == 0, "top_logprobs",
           "it needs \"logprobs\": true");
    if (top_logprobs_ > 0) request_.alternatives = top_logprobs_;
    if (!may_call_) request_.tools.clear();
    if (!request_.tools.empty())
      request_.chat.variables.push_back({Field::Kind::list, "tools", {}, request_.tools});
  }

  bool read_sampling(Field& field) {
    const std::string& key = field.key;
    Sampling& sampling = request_.sampling;
    if (key == "temperature") {
      sampling.temperature = number_between(field, 0, 100);
    } else if (key == "top_p") {
      sampling.top_p = std::max(number_between(field, 0, 1), 1e-30);  // 0 keeps the likeliest.
    } else if (key == "top_k") {
      sampling.top_k = std::max<int64_t>(whole_between(field, -1, INT32_MAX), 0);
    } else if (key == "presence_penalty") {
      sampling.presence_penalty = number_between(field, -2, 2);
    } else if (key == "frequency_penalty") {
      sampling.frequency_penalty = number_between(field, -2, 2);
    } else if (key == "logit_bias") {
      read_biases(members_of(field));
    } else if (key == "seed") {
      request_.seed = seed_of(field);
    } else if (key == "min_p" || key == "repetition_penalty") {
      const int neutral = key == "min_p" ? 0 : 1;
      if (number_between(field, 0, 100) != neutral) fail("only {} is supported", neutral);
    } else {
      return false;
    }
    return true;
  }

  void read_biases(const std::vector<Field>& biases) {
    if (biases.size() > kMaxBiases) fail("it has more than {} ids", kMaxBiases);
    for (const Field& bias : biases) {
      if (bias.key.find_first_not_of("0123456789") != bias.key.npos)
        fail("its key {} is no token id", excerpt(bias.key));
      request_.sampling.logit_bias.emplace_back(
          whole_between({Field::Kind::number, {}, bias.key}, 0, INT32_MAX),
          number_between(bias, -100, 100));
    }
  }

  bool read_output(Field& field) {
    const std::string& key = field.key;
    if (key == "model") {
      request_.model = string_of(field);
    } else if (key == "max_tokens" || key == "max_completion_tokens") {
      const int64_t most = whole_between(field, 0, INT32_MAX);
      if (request_.max_tokens.value_or(most) != most)
        fail("'max_tokens' and 'max_completion_tokens' differ; keep one");
      request_.max_tokens = most;
    } else if (key == "n") {
      request_.choices = whole_between(field, 1, ApiRequest::kMaxSequences);
    } else if (key == "stop") {
      read_stops(field.is_list() ? std::span(field.items) : std::span(&field, 1));
    } else if (key == "ignore_eos") {
      request_.ignores_end = truth_of(field);
    } else if (key == "stream") {
      request_.streams = truth_of(field);
    } else if (key == "stream_options") {
      for (const Field& option : members_of(field)) {
        if (option.key == "include_usage") {
          request_.streams_usage = truth_of(option);
        } else if (option.key != "include_obfuscation" || truth_of(option)) {
          fail("{} is not supported; remove it", excerpt(option.key));
        }
      }
    } else {
      return false;
    }
    return true;
  }

  void read_stops(std::span<Field> stops) {
    if (stops.size() > kMaxStops) fail("it has more than {} strings", kMaxStops);
    for (Field& stop : stops) {
      const std::string& text = request_.stops.emplace_back(string_of(stop));
      if (text.empty() || text.size() > kMaxStopBytes)
        fail("each string must have from 1 to {} bytes", kMaxStopBytes);
    }
  }

  bool read_completion(Field& field) {
    const std::string& key = field.key;
    if (key == "prompt") {
      const bool has_several =
          field.is_list() && !field.items.empty() && field.items[0].kind != Field::Kind::number;
      for (Field& one : has_several ? std::span(field.items) : std::span(&field, 1))
        request_.prompts.push_back(prompt_of(one));
    } else if (key == "echo") {
      request_.echoes = truth_of(field);
    } else if (key == "logprobs") {
      if (field.kind != Field::Kind::truth || truth_of(field))
        request_.alternatives = whole_between(field, 0, kMaxAlternatives);
    } else if (key == "best_of") {
      best_of_ = whole_between(field, 1, INT32_MAX);
    } else {
      return key == "suffix" && !field.has_value();
    }
    return true;
  }

  bool read_chat(Field& field) {
    const std::string& key = field.key;
    if (key == "messages") {
      read_api_messages(std::move(field), request_.chat);
    } else if (key == "logprobs") {
      if (truth_of(field)) request_.alternatives = 0;
    } else if (key == "top_logprobs") {
      top_logprobs_ = whole_between(field, 0, kMaxAlternatives);
    } else if (key == "tools") {
      read_tools(std::move(field.as_list("functions")));
    } else if (key == "tool_choice") {
      may_call_ = field.text == "auto";
      if (!may_call_ && field.text != "none")
        fail(R"(this server cannot force a call; use "auto" or "none")");
    } else if (key == "parallel_tool_calls") {
      request_.parallel_calls = truth_of(field);
    } else if (key == "chat_template_kwargs") {
      for (Field& setting : members_of(field)) add_variable(std::move(setting));
    } else if (key == "reasoning_effort") {
      add_variable(Field::string(key, string_of(field)));
    } else if (key == "response_format") {
      const Field* type = field.find({"type"});
      if (type == nullptr || type->text != "text")
        fail(R"(this server cannot force a format; remove it, or use {{"type": "text"}})");
    } else {
      return key == "modalities" && field.items.size() == 1 && field.items[0].text == "text";
    }
    return true;
  }

  void add_variable(Field variable) {
    for (const std::string_view ours : {"messages", "tools", "add_generation_prompt"}) {
      if (variable.key == ours) fail("'{}' is no setting of a template; remove it", ours);
    }
    request_.chat.variables.push_back(std::move(variable));
  }

  void read_tools(std::vector<Field> tools) {
    if (tools.size() > kMaxTools) fail("it has more than {} tools", kMaxTools);
    for (const Field& tool : tools) {
      const Field* type = tool.find({"type"});
      const Field* function = tool.find({"function"});
      const Field* name = function != nullptr ? function->find({"name"}) : nullptr;
      if (type == nullptr || type->text != "function" || name == nullptr ||
          name->kind != Field::Kind::string || name->text.empty()) {
        fail(R"(each must be {{"type": "function", "function": {{"name": ...}}}})");
      }
      if (const Field* strict = function->find({"strict"});
          strict != nullptr && strict->text == "true") {
        fail("this server cannot hold {} to its schema; remove 'strict'", excerpt(name->text));
      }
    }
    request_.tools = std::move(tools);
  }

  ApiRequest request_;
  std::set<std::string> seen_;
  std::optional<int64_t> best_of_;
  int64_t top_logprobs_ = 0;
  bool may_call_ = true;
};

}  // namespace

ApiRequest read_api_request(std::string_view body, Endpoint endpoint) {
  return RequestReader(endpoint).read(parse_body(body));
}

}  // namespace bevatron::serve
