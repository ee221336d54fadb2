#pragma once

#include "infer/engine.h"

namespace bevatron {

/// Answers each record of `file`, and prints a line of JSON for each in the same order. `defaults`
/// has the settings that a record does not name, and the turns that go around a prompt. All records
/// are checked before `load` is called.
void answer_prompts_file(const std::string& file, const TextRequest& defaults, Engine& engine,
                         const std::function<void()>& load, const Log& log);

}  // namespace bevatron
