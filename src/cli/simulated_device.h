#pragma once

#include <memory>

#include "backend/backend.h"

namespace bevatron {

/// `host` itself or, if BEVATRON_SIMULATED_DEVICE is set, a deferred device that computes with it.
/// The variable's value seeds the order of the device's work.
std::unique_ptr<Backend> simulate_device_if_asked(std::unique_ptr<Backend> host);

}  // namespace bevatron
