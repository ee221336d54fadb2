#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include <array>
#include "data/batch_source.h"
#include "data/chat/conversation.h"

namespace bevatron {

/// Those to which a column can be renamed.
inline constexpr auto kRecordKeys = std::to_array<std::string_view>(
    {"messages", "prompt", "completion", "instruction", "input", "output", "history", "system",
     "reasoning_content", "tools", "documents", "text", "chosen", "rejected", "label"});

/// How a file's columns become the keys of a record.
struct ColumnChoice {
  std::vector<std::pair<std::string, std::string>> renamed;  ///< The key, and its column.
  std::vector<std::string> ignored;
};

struct ChatRecord {
  Conversation conversation;
  ChatVariables variables;
  std::optional<std::string> text;  ///< In place of those: a document, all of which is learned.
  std::set<std::string> unread;     ///< The keys that have a value, and were passed over.
  std::vector<std::string> found_columns;  ///< Of those that were to be renamed.
  Verdict verdict = Verdict::chosen;
  size_t prompt_bytes = 0;  ///< Of a chosen `text`: the start that its rejected one has too.
};

struct RecordAnswers {
  RecordKind kind = RecordKind::examples;
  /// Two for a pair, and otherwise one. The first has the whole row's unread keys and columns.
  std::vector<ChatRecord> answers;
};

/// Reads a row of any kind, or as the `wanted` one. docs/reference/tuning.md has more forms.
RecordAnswers read_record_answers(std::string_view json, const ColumnChoice& columns,
                                  std::optional<RecordKind> wanted);

/// Reads a row in any of the forms that docs/reference/records.md lists.
ChatRecord read_record(std::string_view json, const ColumnChoice& columns = {});

}  // namespace bevatron
