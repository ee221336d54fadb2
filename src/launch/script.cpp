#include "launch/script.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/text.h"
#include "comm/placement/launchers.h"
#include "config/flags/words.h"
#include "config/traps.h"
#include "launch/cluster.h"
#include "launch/file_tests.h"
#include "launch/python_call.h"
#include "launch/shell_words.h"
#include "launch/shim.h"

namespace bevatron {
namespace {

constexpr int64_t kMaxScriptBytes = 16 << 20;

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// A copy must still find the files that lie beside the original, which is its $0.
std::string without_bash_source(std::string text) {
  for (const std::string_view name : {"BASH_SOURCE[0]", "BASH_SOURCE"}) {
    for (size_t at = 1; (at = text.find(name, at)) != std::string::npos; ++at) {
      const bool is_expanded = text[at - 1] == '$' || text[at - 1] == '{';
      if (is_expanded && text[at + name.size()] != '[') text.replace(at, name.size(), "0");
    }
  }
  return text;
}

}  // namespace

LaunchScript::LaunchScript(const Path& file) : file_(file) {
  if (file.extension() == ".py") {
    fail<UsageError>(
        "{} is Python, and `bevatron run` takes the shell script that launches it; or give its "
        "flags to `bevatron train`",
        file.string());
  }
  const std::string bytes = read_file(file, kMaxScriptBytes);
  text_ = decode_text(bytes, file.string(), Unmarked::any_bytes);
  if (text_.ends_with('\r')) text_.pop_back();  // A last line without its line feed.
  if (contains(text_, std::string_view("\0", 1))) {
    fail("{} is a binary file; name a shell script", file.string());
  }
  bash_can_read_ = text_ == bytes && std::filesystem::is_regular_file(file);
}

std::string LaunchScript::code() const {
  std::string code;
  for (const std::string_view line : split_words(text_, "\n")) {
    const size_t start = line.find_first_not_of(" \t");
    if (start != std::string_view::npos && line[start] != '#') (code += line) += '\n';
  }
  return code;
}

Words LaunchScript::batch_directives() const {
  constexpr std::string_view kMark = "#SBATCH";
  Words words;
  for (const std::string_view line : split_words(text_, "\n")) {
    if (!line.starts_with(kMark)) continue;
    // Only what is an option with its value: a stray word would end the reading of the rest.
    const std::string_view rest = line.substr(kMark.size());
    const std::vector<std::string_view> parts = split_words(rest.substr(0, rest.find('#')), " \t");
    for (size_t at = 0; at < parts.size(); ++at) {
      const bool is_value =
          at > 0 && parts[at - 1].starts_with('-') && !contains(parts[at - 1], "=");
      if (is_value || parts[at].starts_with('-')) words.emplace_back(parts[at]);
    }
  }
  return words;
}

Words LaunchScript::interpreter_options() const {
  if (!text_.starts_with("#!")) return {};
  const std::vector<std::string_view> words =
      split_words(std::string_view(text_).substr(0, text_.find('\n')), " \t");
  const auto shell = std::ranges::find_if(words, [](auto word) { return word.ends_with("sh"); });
  Words options(shell == words.end() ? shell : shell + 1, words.end());
  std::erase_if(options, [](const std::string& word) { return word == "-" || word == "--"; });
  return options;
}

bool LaunchScript::expects_mpirun() const {
  const std::string lines = code();
  const bool reads_rank =
      std::ranges::any_of(split_words("RANK LOCAL_RANK"), [&](std::string_view name) {
        // With a default, as in ${NAME:-0}, the script has its own plan for that case.
        return contains(lines, fmt::format("$OMPI_COMM_WORLD_{}", name)) ||
               contains(lines, fmt::format("${{OMPI_COMM_WORLD_{}}}", name));
      });
  return reads_rank && !contains(lines, "mpirun") && !contains(lines, "mpiexec");
}

Program LaunchScript::program(const Session& session, const RunOptions& options,
                              const Log& log) const {
  Environment environment = process_environment();
  const std::optional<Path> bash = find_program("bash", environment);
  if (!bash) fail("there is no bash on PATH to run {}; install it", file_.string());

  if (gpu_listing(environment).empty()) environment[std::string(kNoGpusListedVariable)] = "1";
  const bool has_launcher = environment.contains("SLURM_JOB_ID") || read_launcher(environment).rank;
  const Words directives = batch_directives();
  if (!has_launcher && !directives.empty() && rehearses("srun", options, environment)) {
    enter_batch_job(directives, environment);
  } else if (!has_launcher && expects_mpirun()) {
    log.info(
        "the script expects mpirun around it; it runs once, as rank 0, and all ranks are local");
    enter_first_task(
        "mpirun", options.world_size ? Words{"-np", std::to_string(*options.world_size)} : Words{},
        environment);
  }
  session.enter(environment);

  Program program{*bash, interpreter_options(), std::move(environment)};
  Words& words = program.arguments;
  words.insert(words.begin(), "bash");
  const std::string routed = with_file_tests_routed(text_, entry_point_names(options.entry_points));
  if (bash_can_read_ && routed == text_) {
    words.emplace_back("--");
  } else {
    const Path copy = session.folder() / "script" / file_.filename();
    create_folder(copy.parent_path());
    File::create(copy).write(without_bash_source(routed));
    words.insert(words.end(), {"-c", ". " + quote_for_shell(copy.string())});
  }
  words.insert(words.end(), options.command.begin(), options.command.end());
  return program;
}

std::string LaunchScript::hints() const {
  std::string text;
  const std::string lines = code();
  if (const std::string_view placeholder = find_placeholder(lines); !placeholder.empty()) {
    text += fmt::format("\n  {} looks like a placeholder; fill it in", placeholder);
  }
  const Claim claim = read_launcher(process_environment());
  if (claim.local_rank && claim.local_rank->value > 0) {
    text += fmt::format("\n  it may have no branch for {}; start fewer ranks on each host",
                        claim.local_rank->source);
  }
  return text;
}

}  // namespace bevatron
