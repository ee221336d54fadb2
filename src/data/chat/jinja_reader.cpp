#include <algorithm>

#include "data/chat/jinja.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

bool contains(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

/// The first stretch between `open` and `close` that is fixed text, with no expression in it.
std::optional<std::string> literal_between(std::string_view source, std::string_view open,
                                           std::string_view close) {
  for (size_t at = source.find(open); at != source.npos; at = source.find(open, at + 1)) {
    const std::string_view rest = source.substr(at + open.size());
    const std::string_view text = rest.substr(0, rest.find(close));
    const auto has = [&](std::string_view syntax) { return contains(text, syntax); };
    if (text.size() < rest.size() &&
        std::ranges::none_of(std::initializer_list{"{{", "}}", "{%", "%}", "message["}, has)) {
      return std::string(text);
    }
  }
  return std::nullopt;
}

std::optional<ChatTemplate> as_chatml(std::string_view source) {
  if (contains(source, "<think>") || contains(source, "<|im_sep|>")) return std::nullopt;
  ChatTemplate format = *built_in_template("chatml");
  format.default_system = literal_between(source, "<|im_start|>system\n", "<|im_end|>");
  format.trim = contains(source, "trim") || contains(source, ".strip()");
  if (contains(source, "bos_token")) format.start = "{bos}";
  return format;
}

/// From version 3.1 on, every conversation has a system turn that begins with two dates.
std::optional<ChatTemplate> as_llama3(std::string_view source) {
  constexpr std::string_view kCutoff = "Cutting Knowledge Date: ";
  ChatTemplate format = *built_in_template("llama3");
  if (!contains(source, kCutoff)) return format;
  const auto cutoff = literal_between(source, kCutoff, "\n");
  const auto today = literal_between(source, "date_string = \"", "\"");
  if (!cutoff || !today) return std::nullopt;
  format.system.insert(format.system.find("{content}"),
                       std::string(kCutoff) + *cutoff + "\nToday Date: " + *today + "\n\n");
  format.default_system = "";
  return format;
}

}  // namespace

std::optional<ChatTemplate> recognize_jinja(std::string_view source) {
  std::string text = replace_all(source, "\\n", "\n");
  text = replace_all(replace_all(text, "\\'", "'"), "\\\"", "\"");
  if (contains(text, "<|im_start|>") && contains(text, "<|im_end|>")) return as_chatml(text);
  if (contains(text, "<|start_header_id|>") && contains(text, "<|eot_id|>")) return as_llama3(text);
  // Mistral has [INST] too, but spaces it differently and has no <<SYS>>.
  if (contains(text, "[INST]") && contains(text, "<<SYS>>")) return built_in_template("llama2");
  return std::nullopt;
}

}  // namespace bevatron
