#pragma once

#include "config/loading.h"

namespace bevatron {

/// Gives the source's model the values of the flags that settle its doubts. A doubt that is left is
/// a problem, for the commands that run or convert the model.
void settle_doubts(Source& source, const Flags& flags, Findings& findings);

}  // namespace bevatron
