#pragma once

// One function per command. Each returns the exit status or throws: a UsageError ends the program
// with status 2, and any other exception with status 1.

#include "config/flags/flags.h"

namespace bevatron {

int run_preprocess(const Flags& flags);
int run_train(const Flags& flags);
int run_finetune(const Flags& flags);
int run_plan(const Flags& flags);
int run_batches(const Flags& flags);
int run_eval(const Flags& flags);
int run_eval_tasks(const Flags& flags);  ///< `eval --task`
int run_generate(const Flags& flags);
int run_chat(const Flags& flags);
int run_serve(const Flags& flags);
int run_convert(const Flags& flags);
int run_inspect(const Flags& flags);
int run_retro(const Flags& flags);
int run_selftest(const Flags& flags);
int run_report(const Flags& flags);
// These two read their own words.
int run_script(const std::vector<std::string>& words);
int run_completion(const std::vector<std::string>& words);

}  // namespace bevatron
