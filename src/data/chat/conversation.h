#pragma once

#include <string>
#include <vector>

namespace bevatron {

enum class Role { system, user, assistant };

struct ChatTurn {
  Role role = Role::user;
  std::string content;
  std::string input;    ///< A user's only: the material that the instruction is about.
  bool trained = true;  ///< An assistant's only: false makes the answer mere context.
};

using Conversation = std::vector<ChatTurn>;

}  // namespace bevatron
