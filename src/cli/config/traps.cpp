#include "cli/config/traps.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <ctime>

#include "cli/flags/flag_table.h"
#include "cli/flags/words.h"
#include "cli/gpus.h"
#include "comm/launch/variables.h"

namespace bevatron {
namespace {

void warn_of_gpu_habits(const Flags& flags, const Environment& environment, Findings& findings) {
  const std::string device = flags.has("--device") ? flags.text("--device") : "auto";
  const bool one_thread =
      text_variable(environment, "OMP_NUM_THREADS") == "1" && !flags.has("--threads");
  const std::array kListings{"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"};
  const auto listing = std::ranges::find_if(kListings, [&](const char* name) {
    return text_variable(environment, name).value_or("-1") != "-1";
  });
  const bool lists_gpus =
      listing != kListings.end() && device == "auto" && flags.command() == Command::train;
  if (!one_thread && !lists_gpus) return;
  if (device != "cpu" && (device != "auto" || gpu_count() > 0)) return;

  if (one_thread) {
    findings.warn(
        "OMP_NUM_THREADS=1 suits a rank that drives a GPU, but on CPU it keeps each rank to one "
        "core; give --threads N to use more");
  }
  if (lists_gpus) {
    findings.warn(
        "{} lists GPUs, but bevatron can use none here, so it trains on the CPU; --device cuda "
        "makes that an error, and --device cpu accepts it",
        *listing);
  }
}

void warn_of_placeholders(const Flags& flags, Findings& findings) {
  for (const Flags::Given& given : flags.given()) {
    if (given.spec->type.kind != ValueKind::path) continue;
    const std::string value = join_words(given.values);
    if (const std::string_view placeholder = find_placeholder(value); !placeholder.empty()) {
      findings.warn("{} still holds the placeholder {}", given.spelling, placeholder);
    }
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

}  // namespace

void warn_of_traps(const Flags& flags, const Environment& environment, Findings& findings) {
  const std::string handed = text_variable(environment, kLaunchWarningsVariable).value_or("");
  for (const std::string_view line : split_words(handed, "\n")) findings.warn("{}", line);
  warn_of_gpu_habits(flags, environment, findings);
  warn_of_placeholders(flags, findings);
  warn_of_lost_restarts(flags, findings);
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
