#pragma once

#include <string>
#include <vector>

#include "formats/convert.h"

namespace bevatron {

/// The ways in which the program that loads an export would, unless it is adapted, silently compute
/// or feed the model otherwise than here. Each is a clause with no full stop.
using Differences = std::vector<std::string>;

/// A UsageError that lists them, or with options.allow_differences a warning for each.
void settle_differences(const Differences& differences, const ConvertOptions& options,
                        const Log& log);

}  // namespace bevatron
