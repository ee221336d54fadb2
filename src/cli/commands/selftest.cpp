#include "base/error.h"
#include "cli/commands/commands.h"

namespace bevatron {

int run_selftest(const Flags& /*flags*/) { fail("this build has no selftest command"); }

}  // namespace bevatron
