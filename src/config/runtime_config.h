#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/log.h"
#include "comm/placement.h"
#include "config/flags/flags.h"

namespace bevatron {

enum class DeviceChoice { automatic, cpu, cuda };

/// Where and as which rank a command runs.
struct RuntimeConfig {
  DeviceChoice device = DeviceChoice::automatic;
  bool deterministic = false;
  int threads = 0;  ///< Per rank; 0 leaves the choice to the command.

  std::optional<int> nproc;
  std::optional<int> rank;
  std::optional<int> world_size;
  std::optional<int> local_rank;
  std::string dist_url;
  double timeout_seconds = 600;

  /// For find_placement.
  LaunchFlags launch() const;
};

/// Never throws, since the world size is needed before the rest can be checked: a bad value reads
/// as absent here, and train_config and its siblings report it.
RuntimeConfig runtime_config(const Flags& flags);

/// For a command with no other settings: throws a UsageError if any flag is bad.
RuntimeConfig checked_runtime_config(const Flags& flags, const Log& log);

/// (flag, value) for each setting on which all ranks must agree. Every rank gets the same flags in
/// the same order; paths and the flags that may differ between ranks are left out.
std::vector<std::pair<std::string, std::string>> agreed_settings(const Flags& flags);

}  // namespace bevatron
