#pragma once

#include "comm/control/secret.h"
#include "comm/placement.h"

namespace bevatron {

inline constexpr const char* kSecretVariable = "BEVATRON_JOB_SECRET";

/// The variable's value, or else the user's own secret, which is made on first use: in the home
/// folder, which a cluster's hosts share, or for this host alone if no home can take it.
Secret find_job_secret(const Environment& environment);

/// Puts a secret into the environment of a Slurm step whose containers may not see the home folder.
/// It is the same for all steps of an allocation, and worth nothing after it.
void lend_secret_to_containers(Environment& environment);

}  // namespace bevatron
