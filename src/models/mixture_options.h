#pragma once

#include "models/options.h"

// The parts of set_options() and option_faults() that are about a model's experts.

namespace bevatron {

std::vector<SetOption> mixture_options(const ModelSpec& model);
std::vector<std::string> mixture_faults(const ModelSpec& model);

}  // namespace bevatron
