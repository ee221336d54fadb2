#pragma once

#include <optional>

#include "config/findings.h"
#include "models/spec.h"
#include "nn/fp8_scaling.h"

namespace bevatron {

/// Nothing unless the flags ask for 8-bit products.
std::optional<Fp8Config> read_fp8(const Flags& flags, const ModelSpec& model, Findings& findings);

}  // namespace bevatron
