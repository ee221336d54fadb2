#include "launch/runners.h"

#include <algorithm>

#include "base/error.h"
#include "config/flags/words.h"
#include "launch/cluster.h"

namespace bevatron {
namespace {

bool is_one_of(std::string_view word, std::string_view list) {
  return std::ranges::count(split_words(list), word) > 0;
}

bool calls_entry_point(const Words& command, const CallContext& context) {
  const std::string program = Path(command[0]).filename();
  const auto arguments = std::span(command).subspan(1);
  if (!runs_python(program)) {
    const auto inner = find_run_command(program, arguments, context);
    return inner && inner->reaches_entry_point;
  }
  try {
    return read_python_call(program, arguments, context).is_entry_point;
  } catch (const Error&) {
    return true;  // Its shim will say what is wrong.
  }
}

}  // namespace

bool manages_python(std::string_view program) {
  return is_one_of(program, "uv conda mamba micromamba poetry pixi pdm pipenv hatch");
}

bool is_runner(std::string_view program) {
  return manages_python(program) ||
         is_one_of(program, "nsys ncu nvprof rocprof rocprofv3 numactl singularity apptainer");
}

std::optional<RunCommand> find_run_command(std::string_view runner,
                                           std::span<const std::string> arguments,
                                           const CallContext& context) {
  RunCommand command;
  const bool is_manager = manages_python(runner);
  size_t& at = command.start;
  if (is_manager) at = std::ranges::find(arguments, "run") - arguments.begin() + 1;
  for (; at < arguments.size(); ++at) {
    const std::string& word = arguments[at];
    if (is_manager && word.starts_with("--directory=")) command.folder = word.substr(12);
    if (is_manager && at + 1 < arguments.size() &&
        is_one_of(word, "--directory --cwd --python -p --with --extra --group -n --name")) {
      if (is_one_of(word, "--directory --cwd")) command.folder = arguments[at + 1];
      ++at;
      continue;
    }
    const std::string name = word.starts_with('-') ? "" : Path(word).filename().string();
    const bool implies_python = runner == "uv" && (name.ends_with(".py") || word == "-m");
    command.is_shell = is_one_of(name, "bash sh") || name.ends_with(".sh");
    if (!implies_python && !command.is_shell && !runs_python(name) && !starts_tasks(name) &&
        !is_runner(name)) {
      continue;
    }
    if (implies_python) command.words = {"python"};
    command.words.insert(command.words.end(), arguments.begin() + at, arguments.end());
    command.reaches_entry_point = !command.is_shell && calls_entry_point(command.words, context);
    return command;
  }
  return std::nullopt;
}

}  // namespace bevatron
