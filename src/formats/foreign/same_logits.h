#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "models/spec.h"

// Whether another program, given an export, computes what a model does. `kept` is the model as that
// program understands it, so an option that an exporter has never heard of shows as a difference.

namespace bevatron {

/// Copies the sizes that tensors tell, the model's other parts, and what no logit depends on.
void carry_over(const ModelSpec& model, ModelSpec& kept);

/// Each continues "the model has", and ends ", unlike NAME".
std::vector<std::string> logit_differences(const ModelSpec& model, const ModelSpec& kept,
                                           std::string_view name);

}  // namespace bevatron
