#pragma once

#include "comm/placement/variables.h"

namespace bevatron {

/// What one source, a launcher or the flags, says of this process.
struct Claim {
  std::string launcher = "none";
  std::optional<Given> rank;
  std::optional<Given> world_size;
  std::optional<Given> local_rank;
  std::optional<Given> local_size;
  std::string job_id;
  bool has_unique_id = false;
  std::optional<std::string> first_host;  ///< Rank 0's, where the launcher tells.
  bool shares_output = false;
  bool holds_master_port = false;  ///< Whether the launcher itself listens on MASTER_PORT.

  /// Adds the numbers that `other` gives. Throws a UsageError where both give one and they differ.
  void merge(const Claim& other);
};

/// The claim of the innermost launcher that left its variables in `environment`.
Claim read_launcher(const Environment& environment);

/// Whether a launcher or scheduler says that the job has ranks on several hosts.
bool spans_hosts(const Claim& claim, const Environment& environment);

/// The first name in a Slurm list such as "gpu[07-12,20],login1".
std::string first_slurm_host(std::string_view list);

}  // namespace bevatron
