#pragma once

#include "models/options.h"

// The parts of set_options() and option_faults() that are about latent attention and look-ahead.

namespace bevatron {

/// Whether `rotary` is in use. As in Megatron, latent attention turns beside learned positions too.
inline bool turns_channels(const ModelSpec& model) {
  return model.positions == PositionKind::rotary || model.latent.has_value();
}

/// Each gives nothing for a model without that part.
std::vector<SetOption> latent_options(const ModelSpec& model);
std::vector<SetOption> look_ahead_options(const ModelSpec& model);
std::vector<std::string> latent_faults(const ModelSpec& model);
std::vector<std::string> look_ahead_faults(const ModelSpec& model);

}  // namespace bevatron
