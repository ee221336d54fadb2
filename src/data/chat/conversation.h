#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/chat/field.h"

namespace bevatron {

enum class Role { system, user, assistant, tool };

struct ChatTurn {
  Role role = Role::user;
  std::string content;
  std::string input;    ///< A user's only: the material that the instruction is about.
  bool trained = true;  ///< An assistant's only: false makes the answer mere context.
  /// The message's other keys, such as `tool_calls`, for the template. Two have a meaning here:
  /// `role` is a finer name, such as developer, for templates that know it; and `content`, which
  /// may be null, takes the place of the text.
  std::vector<Field> others;
};

using Conversation = std::vector<ChatTurn>;

/// What a template is given beside the messages: `tools`, `documents`, or one of its own settings.
using ChatVariables = std::vector<Field>;

struct MarkedText {
  std::vector<int32_t> ids;
  std::vector<bool> trained;  ///< Whether the loss covers the prediction of that id.
};

}  // namespace bevatron
