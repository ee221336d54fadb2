#pragma once

#include "config/findings.h"
#include "models/execution.h"
#include "models/spec.h"

namespace bevatron {

/// How the flags deal the layers of `model` out to a pipeline of `pp` ranks.
PipelineSplit read_pipeline(const Flags& flags, const ModelSpec& model, int pp, Findings& findings);

}  // namespace bevatron
