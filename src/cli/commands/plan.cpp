#include "plan/plan.h"

#include "base/standard_output.h"
#include "cli/commands/commands.h"

namespace bevatron {

int run_plan(const Flags& flags) {
  const Plan plan = make_plan(flags, Log::diagnostics());
  print_result(flags.has("--json") ? plan_as_json(plan) : plan_as_text(plan));
  return 0;
}

}  // namespace bevatron
