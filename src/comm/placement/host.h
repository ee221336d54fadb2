#pragma once

#include <optional>
#include <string>

#include "base/files.h"

// What this process can learn of the machine that it runs on.

namespace bevatron {

/// The host's name, a space, and what tells it from another host of that name.
std::string host_identity();

struct CoreSet {
  int count = 1;
  std::string identity;  ///< Equal for equal sets.
};

/// The cores in this thread's affinity mask.
CoreSet allowed_cores();

/// The tightest CPU quota, in cores, of this process's cgroup and those above it. It is read from
/// `proc` and `sys` under `root`.
std::optional<double> cpu_quota(const Path& root = "/");

}  // namespace bevatron
