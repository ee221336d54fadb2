#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"

namespace bevatron {

struct TitledText {
  std::string title;
  std::string text;
};

struct Question {
  std::string text;
  std::vector<std::string> choices;
  std::vector<TitledText> passages;
};

/// Calls `take` with each record of a JSON array or JSON Lines file, in the forms that
/// docs/reference/retro.md lists, and with its first answer, if it has one. An error, also one that
/// `take` throws, names the file and the record.
void read_questions(
    const Path& file,
    const std::function<void(const Question&, const std::optional<std::string>& answer)>& take);

}  // namespace bevatron
