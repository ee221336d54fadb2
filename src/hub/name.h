#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/files.h"

namespace bevatron::hub {

/// A model on the Hugging Face hub, written "ORG/NAME" or "ORG/NAME@REVISION".
struct Name {
  std::string repository;
  std::string revision = "main";  ///< A branch, a tag or a commit.
};

/// Nothing for what the hub would not take as a name. One without an ORG needs its revision.
std::optional<Name> parse_name(std::string_view text);

/// The name in `text`, unless that is more likely a path, be it a mistyped one: it exists, or has
/// no revision and either looks like a path or begins with a folder that exists or holds `output`.
std::optional<Name> name_unless_path(std::string_view text, const Path& output = {});

bool is_hexadecimal(std::string_view text, size_t digits);
inline bool is_commit(std::string_view text) { return is_hexadecimal(text, 40); }
/// Whether `text` is a relative path that stays below its start, and needs no escapes in a URL.
bool is_plain_path(std::string_view text);

}  // namespace bevatron::hub
