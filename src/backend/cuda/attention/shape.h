#pragma once

#include <span>

#include "backend/cuda/attention/library.h"
#include "backend/cuda/attention/segments.h"

namespace bevatron::cuda {

/// The shape whose plan serves `op` on a GPU of this capability. Compiling a plan takes seconds, so
/// lengths that are uneven, or no multiple of 128, are masked and share a few rounded-up shapes.
/// Its batch may be smaller than the number of segments, which then take several calls.
AttentionShape fused_shape(const Attention& op, std::span<const Segment> segments, int capability,
                           bool deterministic);

/// For messages.
std::string describe(const AttentionShape& shape);

}  // namespace bevatron::cuda
