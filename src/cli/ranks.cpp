#include "cli/ranks.h"

#include "comm/device/device_job.h"
#include "config/device.h"

namespace bevatron {
namespace {

DeviceLinks links_of(const Flags& flags) {
  const std::string name = flags.text("--distributed-backend");
  if (name.empty()) return DeviceLinks::automatic;
  return name == "nccl" ? DeviceLinks::nccl : DeviceLinks::gloo;
}

}  // namespace

int run_on_ranks(const Flags& flags, const RankCommand& command) {
  const RuntimeConfig runtime = runtime_config(flags);
  const Placement placement = find_placement(runtime.launch(), process_environment());
  const Log log = placement.rank == 0 && !placement.starts_ranks ? command.notes : Log();
  RankNeeds needs;
  try {
    needs = command.configure(placement.world_size, log);
  } catch (const std::exception& error) {
    return fail_before_joining(placement, error);
  }
  if (placement.starts_ranks) {
    std::vector<std::string> arguments{"bevatron", std::string(spec_of(flags.command()).name)};
    arguments.insert(arguments.end(), flags.words().begin(), flags.words().end());
    return run_local_ranks(placement.world_size, arguments);
  }
  JobSpec spec{needs.mesh};
  for (const auto& [name, value] : agreed_settings(flags)) spec.settings.push_back({name, value});
  nccl::ask_for_launch_order();
  nccl::close_needless_ports(placement.local_size == placement.world_size);
  if (command.prepare) command.prepare();
  return run_job(placement, spec, [&](Job& job) {
    const auto backend = make_backend(runtime, needs.dtype, log, job.placement());
    run_on_device(job, *backend, {links_of(flags), log},
                  [&](Job& on_device) { command.body(on_device, *backend); });
  });
}

}  // namespace bevatron
