#pragma once

#include <string>

#include "backend/cuda/attention/composed.h"
#include "backend/cuda/attention/fused.h"

namespace bevatron::cuda {

/// Runs both passes of `fused` on random values laid out as the op's, and compares them with
/// composed attention. Returns the name of what is wrong, or nothing. It waits for the GPU.
std::string probe(Backend& backend, const Attention& op, const FusedAttention& fused,
                  ComposedAttention& composed);

}  // namespace bevatron::cuda
