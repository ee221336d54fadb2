#include "base/error.h"
#include "cli/commands/commands.h"

namespace bevatron {

int run_generate(const Flags& /*flags*/) { fail("this build has no generate command"); }

}  // namespace bevatron
