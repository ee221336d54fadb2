#pragma once

#include <functional>

#include "backend/backend.h"
#include "base/log.h"
#include "comm/job.h"
#include "comm/nccl/api.h"

namespace bevatron {

/// What carries tensors between devices: --distributed-backend.
enum class DeviceLinks { automatic, nccl, gloo };

struct DeviceJobOptions {
  DeviceLinks links = DeviceLinks::automatic;
  Log log;
  std::function<nccl::Api()> load_nccl = nccl::load;
};

/// Runs `body` as the same rank of a job whose mesh carries the tensors of `backend`. For a host
/// backend that is `job` itself. Collective.
void run_on_device(Job& job, Backend& backend, const DeviceJobOptions& options,
                   const std::function<void(Job&)>& body);

}  // namespace bevatron
