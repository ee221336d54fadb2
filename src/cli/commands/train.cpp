#include "base/error.h"
#include "cli/commands/commands.h"

namespace bevatron {

int run_train(const Flags& /*flags*/) { fail("this build has no train command"); }

}  // namespace bevatron
