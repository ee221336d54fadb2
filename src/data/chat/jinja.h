#pragma once

// Between ChatTemplate and the Jinja templates of transformers. Jinja is never run: the known
// families are told by their markers.

#include <optional>
#include <string>
#include <string_view>

#include "data/chat/chat_template.h"
#include "data/tokenizer.h"

namespace bevatron {

inline constexpr std::string_view kJinjaName = "chat_template.jinja";

struct JinjaFile {
  Path path;
  std::string source;
};

/// The chat template that lies beside a tokenizer's files, if any.
std::optional<JinjaFile> find_jinja_template(const TokenizerSpec& spec);

/// Nothing unless `source` is of the ChatML, LLaMA 2 or LLaMA 3 family.
std::optional<ChatTemplate> recognize_jinja(std::string_view source);

/// A template that writes the same text as `format`, given how {bos} and {eos} are spelled.
std::string to_jinja(const ChatTemplate& format, std::string_view bos, std::string_view eos);

}  // namespace bevatron
