#include "cli/simulated_device.h"

#include "backend/deferred/deferred_backend.h"
#include "comm/launch.h"

namespace bevatron {

std::unique_ptr<Backend> simulate_device_if_asked(std::unique_ptr<Backend> host) {
  const std::string seed = process_environment()["BEVATRON_SIMULATED_DEVICE"];
  if (seed.empty()) return host;
  return deferred::make_backend(
      std::move(host), {std::make_shared<deferred::Scheduler>(RandomKey{}.with(seed).value)});
}

}  // namespace bevatron
