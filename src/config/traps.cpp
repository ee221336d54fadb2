#include "config/traps.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <ctime>

#include "comm/placement/variables.h"
#include "config/flags/flag_table.h"
#include "config/flags/words.h"
#include "config/gpus.h"

namespace bevatron {
namespace {

void check_gpu_habits(const Flags& flags, const Environment& environment, Findings& findings) {
  const std::string device = flags.has("--device") ? flags.text("--device") : "auto";
  const bool one_thread =
      text_variable(environment, "OMP_NUM_THREADS") == "1" && !flags.has("--threads");
  const std::string listing = gpu_listing(environment);
  const bool lists_gpus = !listing.empty() && device == "auto" && flags.command() == Command::train;
  if (!one_thread && !lists_gpus) return;
  if (device != "cpu" && (device != "auto" || gpu_count() > 0)) return;

  if (one_thread) {
    findings.warn(
        "OMP_NUM_THREADS=1 suits a rank that drives a GPU, but on CPU it keeps each rank to one "
        "core; give --threads N to use more");
  }
  if (!lists_gpus) return;
  // Scripts list the GPUs of their author's machine, which says nothing of this one.
  if (environment.contains(std::string(kNoGpusListedVariable)) && !listing.starts_with("SLURM") &&
      !has_unusable_gpu()) {
    findings.note("the script sets {}, but this machine has no GPU", listing);
  } else {
    findings.problem(
        "{} lists GPUs, but none can be used: {}. To train on the CPU, add --device cpu", listing,
        why_no_gpu());
  }
}

/// Whether `name` has today's date followed by the hour, however they are punctuated.
bool has_time_stamp(std::string name) {
  std::erase_if(name, [](char letter) { return std::isdigit(static_cast<uint8_t>(letter)) == 0; });
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 16> stamp{};
  std::strftime(stamp.data(), stamp.size(), "%y%m%d%H", ::localtime_r(&now, &local));
  return name.find(stamp.data()) != std::string::npos;
}

void warn_of_lost_restarts(const Flags& flags, Findings& findings) {
  const Path save = flags.text("--save");
  if (save.empty()) return;
  std::error_code ignored;
  const bool has_saved =
      std::filesystem::exists(save / "latest_checkpointed_iteration.txt", ignored);
  if (!has_saved && save == flags.text("--load") && has_time_stamp(save.string())) {
    findings.warn(
        "--load {} has the present time in its name, so a restart would look elsewhere and not "
        "resume; give --save and --load a fixed name",
        save.string());
  }
}

/// The first "<name>", "${NAME}", "$(command)" or "$NAME" in a path, or its leading "~".
std::string_view find_unfilled(std::string_view path) {
  if (path.starts_with('~')) return path.substr(0, path.find('/'));
  for (size_t open = 0; (open = path.find_first_of("<$", open)) != std::string_view::npos; ++open) {
    const std::string_view rest = path.substr(open);
    for (const auto& [opening, closing] : {std::pair("<", '>'), {"${", '}'}, {"$(", ')'}}) {
      const size_t close = rest.find(closing);
      if (rest.starts_with(opening) && close != rest.npos) return rest.substr(0, close + 1);
    }
    const auto name_end = std::find_if(rest.begin() + 1, rest.end(), [](char letter) {
      return std::isalnum(static_cast<uint8_t>(letter)) == 0 && letter != '_';
    });
    if (rest.starts_with('$') && name_end > rest.begin() + 1) return {rest.begin(), name_end};
  }
  return {};
}

/// That, unless something really has the name.
std::string_view placeholder_in(std::string_view path) {
  const std::string_view placeholder = find_unfilled(path);
  if (placeholder.empty()) return {};
  const size_t name_end = path.find('/', path.find(placeholder) + placeholder.size());
  std::error_code ignored;
  return std::filesystem::exists(path.substr(0, name_end), ignored) ? "" : placeholder;
}

}  // namespace

void check_traps(const Flags& flags, const Environment& environment, Findings& findings) {
  const std::string handed = text_variable(environment, kLaunchWarningsVariable).value_or("");
  for (const std::string_view line : split_words(handed, "\n")) findings.warn("{}", line);
  check_gpu_habits(flags, environment, findings);
  for (const std::string& fault : placeholder_faults(flags)) findings.warn("{}", fault);
  warn_of_lost_restarts(flags, findings);
}

std::vector<std::string> placeholder_faults(const Flags& flags) {
  std::vector<std::string> faults;
  for (const auto& [spec, spelling, values, fault] : flags.given()) {
    const bool is_used =
        spec->treatment != Treatment::no_effect &&
        (flags.command() == Command::plan || spec->commands.contains(flags.command()));
    if (spec->type.kind != ValueKind::path || !is_used) continue;
    // A placeholder with spaces that is not in quotes comes as several values.
    const std::string joined = join_words(values);
    std::vector<std::string_view> paths(values.begin(), values.end());
    const auto is_split = [](std::string_view path) {
      return path.find('<') != path.npos && path.find('>') == path.npos;
    };
    if (std::ranges::any_of(paths, is_split)) paths.emplace_back(joined);
    for (const std::string_view path : paths) {
      const std::string_view placeholder = placeholder_in(path);
      if (placeholder.empty()) continue;
      faults.push_back(fmt::format(
          "{} still holds the placeholder {}{}; put a path in its place", spelling, placeholder,
          placeholder.starts_with('<') ? "" : ", which no shell has expanded"));
      break;
    }
  }
  return faults;
}

std::string gpu_listing(const Environment& environment) {
  for (const char* name :
       {"SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"}) {
    const std::string list = text_variable(environment, name).value_or("-1");
    // Slurm's word for none.
    if (list != "-1" && list != "NoDevFiles") return fmt::format("{}={}", name, list);
  }
  return {};
}

std::string_view find_placeholder(std::string_view text) {
  const auto is_letter = [](char letter) {
    return std::isalpha(static_cast<uint8_t>(letter)) != 0;
  };
  for (size_t open = 0; (open = text.find('<', open)) != std::string_view::npos; ++open) {
    const size_t close = text.find_first_of("<>$\n", open + 1);
    if (close == std::string_view::npos || text[close] != '>') continue;
    if (is_letter(text[open + 1]) && is_letter(text[close - 1])) {
      return text.substr(open, close + 1 - open);
    }
  }
  return {};
}

}  // namespace bevatron
