#include "data/chat/chat_template.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace bevatron {
namespace {

using Kind = PatternPart::Kind;

constexpr std::array kPlaceholders{
    PatternPart{Kind::content, "{content}"}, PatternPart{Kind::input, "{input}"},
    PatternPart{Kind::bos, "{bos}"}, PatternPart{Kind::eos, "{eos}"}};

ChatTemplate instruction_template() {
  return {.name = "instruction",
          .user = "Carry out the task that follows.\n\n### Instruction:\n{content}\n\n",
          .user_with_input =
              "Carry out the task that follows, using the material given with it.\n\n"
              "### Instruction:\n{content}\n\n### Input:\n{input}\n\n",
          .generation_prompt = "### Response:"};
}

ChatTemplate chatml_template() {
  return {.name = "chatml",
          .start = "",
          .system = "<|im_start|>system\n{content}<|im_end|>\n",
          .user = "<|im_start|>user\n{content}<|im_end|>\n",
          .generation_prompt = "<|im_start|>assistant\n",
          .end = "<|im_end|>",
          .after_end = "\n"};
}

ChatTemplate llama2_template() {
  return {.name = "llama2",
          .start = "",
          .system = "<<SYS>>\n{content}\n<</SYS>>\n\n",
          .user = "{bos}[INST] {content} [/INST]",
          .assistant = " {content} ",
          .system_inside_user = true,
          .trim = true};
}

ChatTemplate llama3_template() {
  return {.name = "llama3",
          .start = "<|begin_of_text|>",
          .system = "<|start_header_id|>system<|end_header_id|>\n\n{content}<|eot_id|>",
          .user = "<|start_header_id|>user<|end_header_id|>\n\n{content}<|eot_id|>",
          .generation_prompt = "<|start_header_id|>assistant<|end_header_id|>\n\n",
          .end = "<|eot_id|>",
          .trim = true};
}

ChatTemplate retro_template() {
  return {.name = "retro",
          .start = "",
          .system = "System: {content}\n\n",
          .user = "User: {content}\n\n",
          .generation_prompt = "Assistant:",
          .assistant = " {content}",
          .default_system = "An assistant answers a user's questions, clearly and correctly."};
}

/// The length of the "{word}" that `text` begins with, or 0.
size_t braced_word_size(std::string_view text) {
  if (!text.starts_with('{')) return 0;
  const size_t close = text.find_first_not_of("abcdefghijklmnopqrstuvwxyz_", 1);
  return close > 1 && close != text.npos && text[close] == '}' ? close + 1 : 0;
}

void check_pattern(std::string_view key, std::string_view pattern, int contents, int inputs = 0) {
  const std::vector<PatternPart> parts = split_pattern(pattern);
  const auto check = [&](const PatternPart& placeholder, int wanted) {
    if (std::ranges::count(parts, placeholder.kind, &PatternPart::kind) == wanted) return;
    if (wanted == 0) fail("\"{}\" cannot hold {}; remove it", key, placeholder.text);
    fail("\"{}\" must hold {} exactly once", key, placeholder.text);
  };
  check(kPlaceholders[0], contents);
  check(kPlaceholders[1], inputs);
}

}  // namespace

std::optional<ChatTemplate> built_in_template(std::string_view name) {
  for (const ChatTemplate& format : {instruction_template(), chatml_template(), llama2_template(),
                                     llama3_template(), retro_template(), ChatTemplate{}}) {
    if (format.name == name) return format;
  }
  return std::nullopt;
}

std::vector<PatternPart> split_pattern(std::string_view pattern) {
  std::vector<PatternPart> parts;
  for (size_t at = 0; at < pattern.size();) {
    const std::string_view word = pattern.substr(at, braced_word_size(pattern.substr(at)));
    if (word.empty()) {
      ++at;
      continue;
    }
    const auto known = std::ranges::find(kPlaceholders, word, &PatternPart::text);
    if (known == kPlaceholders.end()) {
      fail("{} is no placeholder; use {{content}}, {{input}}, {{bos}} or {{eos}}", word);
    }
    if (at > 0) parts.push_back({Kind::text, pattern.substr(0, at)});
    parts.push_back(*known);
    pattern.remove_prefix(at + word.size());
    at = 0;
  }
  if (!pattern.empty()) parts.push_back({Kind::text, pattern});
  return parts;
}

void check_placeholders(const ChatTemplate& format) {
  check_pattern("start", format.start, 0);
  check_pattern("system", format.system, 1);
  check_pattern("user", format.user, 1);
  if (format.user_with_input) check_pattern("user_with_input", *format.user_with_input, 1, 1);
  check_pattern("generation_prompt", format.generation_prompt, 0);
  check_pattern("assistant", format.assistant, 1);
  check_pattern("end", format.end, 0);
  check_pattern("after_end", format.after_end, 0);
  const auto is_token = [](const PatternPart& part) {
    return part.kind == Kind::bos || part.kind == Kind::eos;
  };
  if (format.system_inside_user && std::ranges::any_of(split_pattern(format.system), is_token)) {
    fail(R"(with "system_inside_user", "system" cannot hold {{bos}} or {{eos}}; remove them)");
  }
}

}  // namespace bevatron
