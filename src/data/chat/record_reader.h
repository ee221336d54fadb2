#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "base/files.h"
#include "data/chat/conversation.h"

namespace bevatron {

/// Both count from 1.
struct RecordPlace {
  int64_t number = 0;
  int64_t line = 0;

  /// "record 3 (line 12)"
  std::string text() const;
};

/// Calls `take` with each record of a JSON array or JSON Lines file, in any of the forms that
/// docs/fine-tuning.md lists. An error, also one that `take` throws, names the file and the place.
void read_conversations(const Path& file,
                        const std::function<void(const Conversation&, const RecordPlace&)>& take);

}  // namespace bevatron
