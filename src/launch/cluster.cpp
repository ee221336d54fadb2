#include "launch/cluster.h"

#include <algorithm>

#include "comm/placement/variables.h"
#include "config/flags/value_type.h"
#include "config/flags/words.h"
#include "launch/launcher_options.h"

namespace bevatron {
namespace {

constexpr const char* kTasksVariable = "BEVATRON_RUN_TASKS";

constexpr OptionSyntax kSlurm{
    .program = "srun",
    .without_value =
        "label verbose quiet exclusive overlap exact whole unbuffered kill-on-bad-exit no-kill "
        "overcommit oversubscribe pty contiguous immediate hold multi-prog preserve-env "
        "disable-status quit-on-interrupt no-allocate nice propagate reboot spread-job test-only "
        "use-min-nodes x11 compress bcast external-launcher requeue no-requeue help usage version "
        "container-mount-home no-container-mount-home container-remap-root "
        "no-container-remap-root container-entrypoint no-container-entrypoint "
        "container-entrypoint-log container-writable container-readonly",
    .with_value = "A B C D G J L M N S T W a b c d e i m n o p q r t w x"};

// Open MPI's options, and the common ones of MPICH.
constexpr OptionSyntax kMpi{
    .program = "mpirun",
    .with_value =
        "n np c N npernode npersocket ppn H host hosts hostfile machinefile f x wdir wd path "
        "prefix map-by bind-to rank-by rf rankfile output output-filename timeout app tune am "
        "cpus-per-proc cpus-per-rank cpu-set cpu-list stdin display report-pid report-uri "
        "launcher bootstrap iface envlist genvlist",
    .with_two_values = "mca gmca omca prtemca pmixmca env genv",
    .otherwise = 0,
    .has_short_options = false};

std::optional<int> count_in(const Environment& environment, std::string_view name) {
  const std::optional<Given> given = number_variable(environment, name);
  return given ? std::optional(given->value) : std::nullopt;
}

int capped_product(int64_t left, int64_t right) {
  return static_cast<int>(std::min(left * right, static_cast<int64_t>(kMaxRanks)));
}

/// Options win over the variables of the allocation. 0 if neither says.
int slurm_tasks(const LauncherOptions& options, const Environment& environment) {
  if (const auto tasks = options.number("ntasks n")) return *tasks;
  auto nodes = options.number("nodes N");
  auto per_node = options.number("ntasks-per-node tasks-per-node");
  const auto allocated = count_in(environment, "SLURM_NTASKS");
  if (!nodes && !per_node && allocated) return *allocated;
  if (!nodes) nodes = count_in(environment, "SLURM_NNODES");
  if (!per_node) per_node = count_in(environment, "SLURM_NTASKS_PER_NODE");
  return nodes || per_node ? capped_product(nodes.value_or(1), per_node.value_or(1)) : 0;
}

void set_all(Environment& environment, std::string_view names, const std::string& value) {
  for (const std::string_view name : split_words(names)) environment[std::string(name)] = value;
}

int enter_slurm_task(const LauncherOptions& options, Environment& environment) {
  const int tasks = slurm_tasks(options, environment);
  set_all(environment, "SLURM_PROCID SLURM_LOCALID SLURM_NODEID", "0");
  set_all(environment, "SLURM_NTASKS SLURM_NPROCS", std::to_string(std::max(tasks, 1)));
  if (const auto nodes = options.number("nodes N")) {
    set_all(environment, "SLURM_NNODES", std::to_string(*nodes));
  }
  return tasks;
}

/// From -np, or else from a list of hosts such as "a:8,b:8". 0 if neither says.
int mpi_tasks(const LauncherOptions& options) {
  if (const auto tasks = options.number("np n c")) return *tasks;
  const std::optional<int> per_host = options.number("npernode N ppn");
  const std::string hosts = join_words(options.all("host H hosts"), ",");
  int64_t tasks = 0;
  for (const std::string_view host : split_words(hosts, ",")) {
    const size_t colon = host.rfind(':');
    const int64_t slots =
        colon == std::string_view::npos ? 1 : parse_integer(host.substr(colon + 1)).value_or(1);
    tasks += per_host ? *per_host : capped_product(std::max<int64_t>(slots, 1), 1);
  }
  return capped_product(tasks, 1);
}

int enter_mpi_task(const LauncherOptions& options, Environment& environment) {
  const int tasks = mpi_tasks(options);
  for (const std::string& setting : options.all("x env genv")) {
    const size_t equals = setting.find('=');
    if (equals == std::string::npos) continue;
    environment[setting.substr(0, equals)] = setting.substr(equals + 1);
  }
  set_all(environment, "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_NODE_RANK",
          "0");
  set_all(environment, "OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE",
          std::to_string(std::max(tasks, 1)));
  return tasks;
}

}  // namespace

bool starts_tasks(std::string_view program) {
  return program == "srun" || program == "mpirun" || program == "mpiexec";
}

TaskLaunch read_task_launch(std::string_view program, std::span<const std::string> arguments) {
  if (program != "srun") return {LauncherOptions(kMpi, arguments).length()};
  const LauncherOptions options(kSlurm, arguments);
  return {options.length(), options.text("output o").value_or(""),
          options.has("container-image container-name")};
}

void enter_first_task(std::string_view program, std::span<const std::string> arguments,
                      Environment& environment) {
  const int tasks = program == "srun" ? enter_slurm_task({kSlurm, arguments}, environment)
                                      : enter_mpi_task({kMpi, arguments}, environment);
  environment[kTasksVariable] = std::to_string(tasks);
}

void enter_batch_job(std::span<const std::string> directives, Environment& environment) {
  const LauncherOptions options(kSlurm, directives);
  const auto pass_on = [&](std::string_view variables, const std::optional<int>& value) {
    if (value) set_all(environment, variables, std::to_string(*value));
  };
  if (const int tasks = slurm_tasks(options, {})) {
    pass_on("SLURM_NTASKS SLURM_NPROCS", tasks);
  }
  pass_on("SLURM_NNODES SLURM_JOB_NUM_NODES", options.number("nodes N").value_or(1));
  pass_on("SLURM_NTASKS_PER_NODE", options.number("ntasks-per-node tasks-per-node"));
  pass_on("SLURM_CPUS_PER_TASK", options.number("cpus-per-task c"));
  // "8", "a100:8" or "gpu:a100:8"
  const std::string gpus = options.text("gpus-per-node gres").value_or("");
  if (const std::string count = gpus.substr(gpus.rfind(':') + 1); parse_integer(count)) {
    set_all(environment, "SLURM_GPUS_ON_NODE SLURM_GPUS_PER_NODE", count);
  }
  set_all(environment, "SLURM_JOB_ID SLURM_JOBID SLURM_PROCID SLURM_LOCALID SLURM_NODEID", "0");
  set_all(environment, "SLURM_JOB_NODELIST SLURM_NODELIST SLURMD_NODENAME SLURM_SUBMIT_HOST",
          "localhost");
  set_all(environment, "SLURM_LAUNCH_NODE_IPADDR", "127.0.0.1");
  set_all(environment, "SLURM_JOB_NAME", options.text("job-name J").value_or("bevatron"));
  set_all(environment, "SLURM_SUBMIT_DIR", std::filesystem::current_path());
}

std::optional<int> rehearsed_tasks(const Environment& environment) {
  return count_in(environment, kTasksVariable);
}

}  // namespace bevatron
