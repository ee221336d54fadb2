#pragma once

#include "config/loading.h"

namespace bevatron {

/// Under --moe-use-upcycling, gives a dense source the experts that the flags describe. The run
/// that this has begun goes on as any other. A problem here ends the checks.
void read_upcycling(Source& source, const Flags& flags, Findings& findings, const Log& log);

}  // namespace bevatron
