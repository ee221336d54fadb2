#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/files.h"

// The published forms of benchmarks' records, and the zero-shot prompts that lm-evaluation-harness
// makes of them. Scores compare only if those agree to the byte.

namespace bevatron::tasks {

enum class Layout { hellaswag, arc, mmlu, lambada };

std::string_view name_of(Layout layout);

struct Problem {
  Layout layout = Layout::lambada;
  std::string context;
  /// Each follows the context after a space. LAMBADA has only its last word.
  std::vector<std::string> choices;
  int64_t answer = 0;
  bool lacks_answer = false;   ///< As in HellaSwag's test set.
  bool lacks_subject = false;  ///< MMLU's prompt then has no opening sentence.
};

/// Reads a row of `file`, whose name may tell MMLU's subject.
Problem read_problem(std::string_view json, const Path& file);

/// The columns of MMLU's CSV files, which have no header, if `cells` are a row of one.
std::vector<std::string> mmlu_columns(std::span<const std::string> cells);

}  // namespace bevatron::tasks
