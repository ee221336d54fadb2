#pragma once

#include "nn/linear.h"

namespace bevatron {

/// layer(pass, x), of which only `x` is kept for the backward pass, which runs it again.
Branch recomputed_branch(Backend& backend, const Pass& pass, const Var& x,
                         std::function<Branch(const Pass&, const Var&)> layer);

}  // namespace bevatron
