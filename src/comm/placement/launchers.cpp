#include "comm/placement/launchers.h"

#include "base/error.h"

namespace bevatron {
namespace {

std::optional<std::string> first_set(const Environment& environment,
                                     std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    if (auto text = text_variable(environment, name)) return text;
  }
  return std::nullopt;
}

Claim read_plain(const Environment& environment) {
  Claim claim{.rank = number_variable(environment, "RANK"),
              .world_size = number_variable(environment, "WORLD_SIZE"),
              .local_rank = number_variable(environment, "LOCAL_RANK"),
              .local_size = number_variable(environment, "LOCAL_WORLD_SIZE")};
  if (claim.rank) claim.launcher = "RANK";
  return claim;
}

std::optional<Claim> read_torchrun(const Environment& environment) {
  const auto run = text_variable(environment, "TORCHELASTIC_RUN_ID");
  if (!run) return std::nullopt;
  Claim claim = read_plain(environment);
  claim.launcher = "torchrun";
  // The run's id is "none" unless the user gives one, but on its host the port is the job's alone.
  claim.job_id =
      fmt::format("torchrun {} {}", *run, text_variable(environment, "MASTER_PORT").value_or(""));
  claim.has_unique_id = run != "none";
  claim.shares_output = true;
  claim.holds_master_port = true;
  return claim;
}

std::optional<Claim> read_mpirun(const Environment& environment) {
  const auto rank = number_variable(environment, "OMPI_COMM_WORLD_RANK");
  if (!rank) return std::nullopt;
  const auto job = first_set(environment, {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"});
  return Claim{.launcher = "mpirun",
               .rank = rank,
               .world_size = number_variable(environment, "OMPI_COMM_WORLD_SIZE"),
               .local_rank = number_variable(environment, "OMPI_COMM_WORLD_LOCAL_RANK"),
               .local_size = number_variable(environment, "OMPI_COMM_WORLD_LOCAL_SIZE"),
               .job_id = "mpirun " + job.value_or(""),
               .has_unique_id = job.has_value(),
               .shares_output = true};
}

std::optional<Claim> read_srun(const Environment& environment) {
  const auto rank = number_variable(environment, "SLURM_PROCID");
  if (!rank) return std::nullopt;
  // The script of sbatch looks like task 0 of all that were asked for, but is in no step. The
  // shell of salloc is in a step with a reserved number near 2^32.
  const auto job = first_set(environment, {"SLURM_JOB_ID", "SLURM_JOBID"});
  const auto step = first_set(environment, {"SLURM_STEP_ID", "SLURM_STEPID"});
  const bool in_step = step && !step->starts_with("42949672") && !step->starts_with('-');
  if (job && !in_step && rank->value == 0) return std::nullopt;

  auto tasks = number_variable(environment, "SLURM_STEP_NUM_TASKS");
  if (!tasks) tasks = number_variable(environment, "SLURM_NTASKS");
  // A lone task is a shell or a wrapper, free to start what it likes.
  if (tasks && tasks->value == 1) return std::nullopt;

  Claim claim{.launcher = "srun",
              .rank = rank,
              .world_size = tasks,
              .local_rank = number_variable(environment, "SLURM_LOCALID"),
              .job_id = fmt::format("srun {}.{}", job.value_or(""), step.value_or("")),
              .has_unique_id = job.has_value(),
              .shares_output = true};
  if (const auto hosts =
          first_set(environment, {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"})) {
    claim.first_host = first_slurm_host(*hosts);
    if (claim.first_host == hosts) claim.local_size = tasks;
  }
  return claim;
}

void merge_number(std::optional<Given>& known, const std::optional<Given>& other) {
  if (known && other && known->value != other->value) {
    fail<UsageError>("{} contradicts {}; correct or remove one of them", other->source,
                     known->source);
  }
  if (!known) known = other;
}

}  // namespace

void Claim::merge(const Claim& other) {
  merge_number(rank, other.rank);
  merge_number(world_size, other.world_size);
  merge_number(local_rank, other.local_rank);
  merge_number(local_size, other.local_size);
  if (launcher == "none") launcher = other.launcher;
}

Claim read_launcher(const Environment& environment) {
  if (auto claim = read_torchrun(environment)) return *claim;
  Claim plain = read_plain(environment);
  std::optional<Claim> outer = read_mpirun(environment);
  if (!outer) outer = read_srun(environment);
  if (!outer) return plain;

  // Each task may run a launcher of its own, such as DeepSpeed's, which starts several ranks.
  if (plain.rank && plain.local_rank && plain.world_size && outer->world_size &&
      plain.world_size->value > outer->world_size->value) {
    return plain;
  }
  outer->merge(plain);
  return *outer;
}

bool spans_hosts(const Claim& claim, const Environment& environment) {
  if (claim.local_size && claim.world_size)
    return claim.local_size->value < claim.world_size->value;
  // The last is DeepSpeed's.
  const auto hosts = first_set(environment, {"SLURM_JOB_NUM_NODES", "SLURM_NNODES", "CROSS_SIZE"});
  return claim.first_host || hosts.value_or("1") != "1";
}

std::string first_slurm_host(std::string_view list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    const size_t digits_end = list.find_first_not_of("0123456789", at + 1);
    const size_t close = list.find(']', at);
    if (close == std::string_view::npos || digits_end == at + 1) {
      fail<UsageError>("cannot read Slurm's node list \"{}\"; set MASTER_ADDR", list);
    }
    host += list.substr(at + 1, digits_end - at - 1);
    at = close;
  }
  return host;
}

}  // namespace bevatron
