#pragma once

// Between ChatTemplate and the Jinja templates of transformers.

#include <optional>
#include <string>
#include <string_view>

#include "data/chat/chat_template.h"
#include "data/tokenizer.h"

namespace bevatron {

inline constexpr std::string_view kJinjaName = "chat_template.jinja";
inline constexpr std::string_view kMoreTemplatesName = "additional_chat_templates";

/// The chat template that transformers finds in a folder, if any. It is named after its file.
std::optional<ChatTemplate> find_jinja_template(const Path& folder);
/// The same for the folder of a tokenizer's files.
std::optional<ChatTemplate> find_jinja_template(const TokenizerSpec& spec);

/// A template that writes what the patterns of `format` say, and marks the answers.
std::string to_jinja(const ChatTemplate& format);
/// The same with {bos} and {eos} spelled out, for a tokenizer whose own may be others.
std::string to_jinja(const ChatTemplate& format, std::string_view bos, std::string_view eos);

}  // namespace bevatron
