#include "comm/device/device_job.h"

#include <algorithm>

#include "comm/collectives.h"
#include "comm/device/probe.h"
#include "comm/device/staged_mesh.h"
#include "comm/nccl/nccl_mesh.h"
#include "comm/placement.h"

namespace bevatron {
namespace {

/// Each rank's device, or empty text for a rank that computes on its host.
std::vector<std::string> gather_devices(Communicator& world, const AsyncBackend* backend) {
  std::vector<std::string> devices = all_gather_text(
      world, backend != nullptr ? backend->device().identity() : "", "the roll call of devices");
  const auto without = std::ranges::find(devices, "");
  const auto with = std::ranges::find_if_not(devices, &std::string::empty);
  if (without != devices.end() && with != devices.end()) {
    fail(
        "rank {} found a GPU, but rank {} found none. Give --device cuda to see why, or --device "
        "cpu",
        with - devices.begin(), without - devices.begin());
  }
  return devices;
}

bool uses_nccl(Communicator& world, const std::vector<std::string>& devices,
               const DeviceJobOptions& options) {
  if (options.links == DeviceLinks::gloo) return false;
  // NCCL takes ranks whose NCCL_HOSTID differs for those of two hosts, which may share a GPU.
  const std::vector<std::string> hosts =
      all_gather_text(world, process_environment()["NCCL_HOSTID"], "the roll call of devices");
  std::map<std::pair<std::string_view, std::string_view>, size_t> users;
  for (size_t rank = 0; rank < devices.size(); ++rank) {
    const size_t first = users.try_emplace({hosts[rank], devices[rank]}, rank).first->second;
    if (first == rank) continue;
    const std::string sharing =
        fmt::format("ranks {} and {} share a GPU, which NCCL refuses", first, rank);
    if (options.links == DeviceLinks::nccl) {
      fail<UsageError>(
          "--distributed-backend nccl: {}. Start one rank for each GPU, or use "
          "--distributed-backend gloo",
          sharing);
    }
    options.log.warn("{}, so all ranks talk through Gloo and host memory, which is much slower",
                     sharing);
    return false;
  }
  return true;
}

Mesh link_devices(Job& job, AsyncBackend& backend, const std::vector<std::string>& devices,
                  const DeviceJobOptions& options) {
  if (!uses_nccl(*job.mesh().world, devices, options)) {
    options.log.info("links: Gloo, through host memory");
    return make_staged_mesh(job.mesh(), backend);
  }
  const nccl::Api api = options.load_nccl();
  options.log.info("links: NCCL {}", api.version);
  return nccl::make_mesh(job.mesh(), backend.device(), api,
                         {job.placement().timeout_seconds, job.abandon()});
}

}  // namespace

void run_on_device(Job& job, Backend& backend, const DeviceJobOptions& options,
                   const std::function<void(Job&)>& body) {
  Communicator& world = *job.mesh().world;
  if (world.size() == 1) return body(job);
  AsyncBackend* async = backend.async();
  const std::vector<std::string> devices = gather_devices(world, async);
  if (async == nullptr) return body(job);

  Job on_device(job.placement(), link_devices(job, *async, devices, options), job.abandon(),
                static_cast<int>(std::ranges::count(devices, devices[world.rank()])));
  try {
    probe_mesh(on_device.mesh(), backend);
    body(on_device);
    async->synchronize();
  } catch (const std::exception& error) {
    // Closing the links may block on work that the other ranks will never join.
    if (job.abandon()) job.abandon()(error);
    throw;
  }
}

}  // namespace bevatron
