#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/log.h"
#include "data/parts.h"
#include "data/tokenizer.h"
#include "tasks/layouts.h"

namespace bevatron::tasks {

/// A choice as the model is given it.
struct Continuation {
  std::vector<int32_t> ids;
  int64_t characters = 0;  ///< Without the space before it. Normalised accuracy divides by them.
};

struct Record {
  std::vector<int32_t> context;  ///< Never empty.
  std::vector<Continuation> choices;
  int64_t answer = 0;
};

/// A benchmark in tokens.
struct Task {
  std::string name;
  Layout layout = Layout::lambada;
  std::vector<Record> records;  ///< Never empty.
};

struct TaskReading {
  const Tokenizer& tokenizer;
  int64_t window = 0;  ///< The most tokens that the model sees. A longer record loses its start.
  std::optional<int64_t> limit;  ///< Keeps only the first records of each task.
  /// Of a folder with splits. By default the test split, unless it is missing or has no answers.
  std::optional<Part> part;
  /// The model's start token, which stands in for an empty context. Without one, the end does.
  std::optional<int32_t> start_id;
};

/// One task for each word, which names a file, a pattern or a folder. Their names differ.
std::vector<Task> read_tasks(const std::vector<std::string>& words, const TaskReading& reading,
                             const Log& log);

}  // namespace bevatron::tasks
