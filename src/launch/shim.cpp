#include "launch/shim.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/error.h"
#include "base/standard_output.h"
#include "comm/placement/job_secret.h"
#include "comm/placement/variables.h"
#include "config/flags/words.h"
#include "config/gpus.h"
#include "config/traps.h"
#include "launch/cluster.h"
#include "launch/flag_edits.h"
#include "launch/runners.h"
#include "launch/shell_words.h"
#include "launch/trainer_processes.h"
#include "launch/watch.h"

namespace bevatron {
namespace {

using Arguments = std::span<const std::string>;

constexpr int kNotFound = 127;  // As in a shell.

/// One call of a shim.
struct Call {
  std::string program;
  Arguments arguments;
  Session session;
  RunOptions options;
  Environment inside;   ///< As the script has it.
  Environment outside;  ///< Without the shims.
};

std::optional<Program> real_program(const Call& call) {
  std::optional<Path> file = find_program(call.program, call.outside);
  if (!file && call.program == "python") file = find_program("python3", call.outside);
  if (!file) return std::nullopt;
  // Python finds its environment from its own path, while mpirun takes a path as an option.
  Program program{*file, {runs_python(call.program) ? file->string() : call.program}, call.outside};
  program.arguments.insert(program.arguments.end(), call.arguments.begin(), call.arguments.end());
  return program;
}

int pass_on(const Call& call) {
  if (const auto program = real_program(call)) become(*program);
  fmt::print(stderr, "{}: command not found\n", call.program);
  return kNotFound;
}

void announce(const Call& call, const PythonCall& python, int world_size) {
  const Log log = call.session.log();
  std::error_code ignored;
  log.info("{} on {} rank{} in place of {}{}", call.options.trains() ? "training" : "planning",
           world_size, world_size == 1 ? "" : "s", python.file,
           std::filesystem::exists(python.file, ignored)
               ? ", which is not run: any changes made to it have no effect"
               : "");
  const Path output = std::filesystem::read_symlink("/proc/self/fd/1", ignored);
  if (call.options.trains() && !call.session.shares_standard_error() &&
      std::filesystem::is_regular_file(output, ignored)) {
    log.info("the script sends the log to {}", output.string());
  }
}

int train_or_plan(const Call& call, PythonCall python) {
  Words notes;
  Words warnings;
  const Log kept([&](std::string_view line) { notes.emplace_back(line); },
                 [&](std::string_view line) { warnings.emplace_back(line); });
  python.flags = edit_flags(python.flags, call.options, kept);
  TrainerProcesses trainer = trainer_processes(python, call.options, call.outside, kept);
  if (trainer.programs.empty()) return 0;

  const Log log = trainer.first_rank == 0 ? call.session.log() : Log();
  if (call.options.mode == RunOptions::Mode::dry_run) {
    for (const std::string& line : warnings) log.warn("{}", line);
    call.session.report(Report::Kind::result, join_for_shell(trainer.programs[0].arguments) + "\n");
    return 0;
  }
  if (trainer.first_rank == 0) announce(call, python, trainer.world_size);
  for (const std::string& line : notes) log.info("{}", line);
  for (Program& program : trainer.programs) {
    program.environment[std::string(kLaunchWarningsVariable)] = join_words(warnings, "\n");
  }
  return watch(call.session, std::move(trainer.programs), trainer.first_rank,
               call.options.trains() ? Watched::trainer : Watched::plan);
}

/// Tells the session of `work`'s start, errors and status.
int reported(const Call& call, Report::Kind start, const std::function<int()>& work) {
  const OwnerWatch owner(call.session);
  call.session.report(start);
  int status = 0;
  try {
    status = work();
  } catch (const Error& error) {
    status = dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
    const std::string line = fmt::format("error: {}\n", error.what());
    if (!call.session.shares_standard_error()) call.session.report(Report::Kind::message, line);
    std::fputs(line.c_str(), stderr);
  }
  call.session.report(Report::Kind::ended, std::to_string(status));
  // What follows the trainer in a script expects it to have trained. The session ends the script.
  while (!call.options.trains() && !owner.is_gone() && Session::at(call.session.folder())) {
    ::sleep(1);
  }
  return status;
}

CallContext context_of(const Call& call) {
  return {call.options.entry_points, gpu_count, call.options.world_size.has_value()};
}

/// For a script that counts the GPUs of a machine without any.
int assumed_gpus(const Call& call) {
  constexpr int kUsualNode = 8;
  const int count = std::min(
      call.options.world_size.value_or(call.options.trains() ? 1 : kUsualNode), kUsualNode);
  call.session.log().info("the script counts this machine's GPUs, and is told {}", count);
  return count;
}

bool asks_torch_for_gpus(const Call& call) {
  if (!is_python(call.program) || call.arguments.size() != 2 || call.arguments[0] != "-c")
    return false;
  std::string code = call.arguments[1];
  std::erase_if(code, [](char letter) { return letter == ' ' || letter == ';' || letter == '\n'; });
  return code == "importtorchprint(torch.cuda.device_count())";
}

int shim_for_nvidia_smi(const Call& call) {
  const std::string asked = join_words(call.arguments);
  const bool lists =
      asked == "-L" || asked == "--list-gpus" ||
      ((asked.starts_with("--query-gpu=name ") || asked.starts_with("--query-gpu=index ")) &&
       asked.find("noheader") != asked.npos);
  const bool is_rehearsal = !call.options.trains() || call.options.world_size;
  if (!lists || !is_rehearsal || real_program(call)) return pass_on(call);
  for (int gpu = 0, count = assumed_gpus(call); gpu < count; ++gpu)
    print_result(fmt::format("{}{}\n", asked.starts_with("--query") ? "" : "GPU ", gpu));
  return 0;
}

int shim_for_runner(const Call& call) {
  const auto command = find_run_command(call.program, call.arguments, context_of(call));
  std::optional<Program> program = real_program(call);
  const bool may_train = command && (command->reaches_entry_point || command->is_shell);
  if (!command || (program && !may_train)) return pass_on(call);
  if (!program || !call.options.trains() || (manages_python(call.program) && !command->is_shell)) {
    if (!program && !manages_python(call.program) && call.options.trains())
      call.session.log().warn("{} is not installed, so its command runs without it", call.program);
    std::error_code absent_checkout;
    if (!command->folder.empty()) std::filesystem::current_path(command->folder, absent_checkout);
    become(task_program(call.session, command->words, call.inside));
  }
  program->environment = call.inside;
  if (const Path named = command->words[0]; runs_python(named.filename().string())) {
    const bool is_linked =
        std::filesystem::exists(call.session.folder() / "bin" / named.filename());
    program->arguments[1 + command->start] =
        call.session.folder() / "bin" / (is_linked ? named.filename() : "python");
  }
  become(*program);
}

int shim_for_python(const Call& call) {
  if (asks_torch_for_gpus(call)) {
    const int gpus = gpu_count();
    print_result(fmt::format("{}\n", gpus > 0 ? gpus : assumed_gpus(call)));
    return 0;
  }
  PythonCall python;
  try {
    python = read_python_call(call.program, call.arguments, context_of(call));
  } catch (const Error&) {
    return reported(call, Report::Kind::trainer_started, []() -> int { throw; });
  }
  if (python.is_entry_point) {
    return reported(call, Report::Kind::trainer_started,
                    [&] { return train_or_plan(call, python); });
  }
  if (python.file.ends_with(".py")) call.session.report(Report::Kind::passed_on, python.file);
  if (call.options.trains() || !python.is_launched) return pass_on(call);
  return reported(call, Report::Kind::trainer_started, [&]() -> int {
    fail(
        "the script launches {}, which is no known entry point; if it takes Megatron's flags, add "
        "--entry-point {}",
        python.file, Path(python.file).filename().string());
  });
}

int shim_for_launcher(const Call& call) {
  const TaskLaunch launch = read_task_launch(call.program, call.arguments);
  const Arguments options = call.arguments.first(launch.command_start);
  const Arguments command = call.arguments.subspan(launch.command_start);
  if (command.empty()) return pass_on(call);
  if (rehearses(call.program, call.options, call.outside)) {
    Environment environment = call.inside;
    enter_first_task(call.program, options, environment);
    if (call.options.trains()) {
      call.session.log().info("{} is left out, and its command runs on this machine", call.program);
    }
    become(task_program(call.session, command, environment));
  }

  Program program = *real_program(call);
  Words wrapper = call.options.as_words();
  wrapper.insert(wrapper.begin(), {own_executable(), "run"});
  wrapper.insert(wrapper.end(), {"--task-of", call.session.folder()});
  program.arguments.insert(program.arguments.begin() + 1 + launch.command_start, wrapper.begin(),
                           wrapper.end());
  const Log log = call.session.log();
  if (launch.uses_container) {
    log.info("the container must have {}", own_executable().string());
    lend_secret_to_containers(program.environment);
  }
  if (!launch.output_file.empty()) log.info("srun sends the log to {}", launch.output_file);
  return reported(call, Report::Kind::launcher_started,
                  [&] { return watch(call.session, {program}, 0, Watched::launcher); });
}

/// Batch scripts ask it for the names of their nodes.
int shim_for_scontrol(const Call& call) {
  const bool lists_hosts = call.arguments.size() >= 2 && call.arguments[0] == "show" &&
                           call.arguments[1].starts_with("hostname");
  if (!lists_hosts || text_variable(call.inside, "SLURM_JOB_NODELIST") != "localhost") {
    return pass_on(call);
  }
  print_result("localhost\n");
  return 0;
}

/// A plan must not queue a job.
int shim_for_sbatch(const Call& call) {
  if (call.options.trains()) return pass_on(call);
  return reported(call, Report::Kind::trainer_started, []() -> int {
    fail("the script would submit a job with sbatch; give `bevatron run` the batch script itself");
  });
}

}  // namespace

bool is_shim(std::string_view program) {
  return runs_python(program) || starts_tasks(program) || program == "scontrol" ||
         program == "sbatch" || program == "nvidia-smi" || is_runner(program);
}

Words shims_for(std::string_view script) {
  Words names{"python", "python3", "torchrun", "deepspeed",
              "srun",   "mpirun",  "mpiexec",  "scontrol"};
  for (const std::string_view word : split_words(script, " \t\n\"'`=;&|(){}-/")) {
    // Scripts also look for Conda's folder through `which conda`.
    if (manages_python(word) && word != "uv" &&
        script.find(fmt::format("{} run", word)) == script.npos) {
      continue;
    }
    if (is_shim(word) && std::ranges::count(names, word) == 0) names.emplace_back(word);
  }
  if (script.find("nvidia-smi") != script.npos) names.emplace_back("nvidia-smi");
  // Wherever uv is, a script that this one calls may use it.
  if (std::ranges::count(names, "uv") == 0 && find_program("uv", process_environment()))
    names.emplace_back("uv");
  return names;
}

int run_shim(std::string_view program, Arguments arguments) {
  const Environment environment = process_environment();
  const Session session = Session::of(environment);
  Call call{std::string(program), arguments, session, session.options(), environment, environment};
  session.leave(call.outside);
  if (runs_python(program)) return shim_for_python(call);
  if (starts_tasks(program)) return shim_for_launcher(call);
  if (is_runner(program)) return shim_for_runner(call);
  if (program == "nvidia-smi") return shim_for_nvidia_smi(call);
  return program == "sbatch" ? shim_for_sbatch(call) : shim_for_scontrol(call);
}

Program task_program(const Session& session, Arguments command, Environment environment) {
  session.enter(environment);
  Program program{.arguments = {command.begin(), command.end()}};
  const Path named = command[0];
  if (runs_python(named.filename().string()) || is_runner(named.filename().string())) {
    program.file = own_executable();
    // So that other Python calls still get this very Python.
    if (named.has_parent_path()) environment["PATH"].insert(0, named.parent_path().string() + ":");
  } else if (const auto file = find_program(command[0], environment)) {
    program.file = *file;
  } else {
    program.file = named;  // Both launchers also look in the current folder.
  }
  program.environment = std::move(environment);
  return program;
}

bool rehearses(std::string_view launcher, const RunOptions& options, const Environment& outside) {
  return !options.trains() || options.world_size || !find_program(launcher, outside);
}

}  // namespace bevatron
