#include "base/error.h"
#include "cli/commands/commands.h"

namespace bevatron {

int run_eval(const Flags& /*flags*/) { fail("this build has no eval command"); }

}  // namespace bevatron
