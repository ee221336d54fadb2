#include "config/same_run.h"

#include <fmt/core.h>

#include <algorithm>

#include "checkpoint/folders.h"
#include "config/flags/flag_table.h"
#include "config/flags/words.h"

namespace bevatron {
namespace {

constexpr std::string_view kIncidentalGroups[] = {"Parallelism",
                                                  "Sharding",
                                                  "Expert parallelism",
                                                  "Recomputation",
                                                  "Machine",
                                                  "Launching ranks",
                                                  "Saving",
                                                  "Logging",
                                                  "Overriding",
                                                  "Replacing outputs",
                                                  "Validation",
                                                  "Batches of validation"};
constexpr std::string_view kIncidentalFlags[] = {"--new-data",
                                                 "--lora-base",
                                                 "--zero-stage",
                                                 "--optimizer-cpu-offload",
                                                 "--optimizer-offload-fraction",
                                                 "--exit-interval",
                                                 "--exit-duration-in-mins",
                                                 "--exit-on-missing-checkpoint",
                                                 "--eval-interval",
                                                 "--eval-iters",
                                                 "--num-workers",
                                                 "--dataloader-save",
                                                 "--data-cache-path"};

bool defines_run(const FlagSpec& spec) {
  return spec.treatment == Treatment::honoured && spec.commands.contains(Command::train) &&
         std::ranges::count(kIncidentalGroups, spec.group) == 0 &&
         std::ranges::count(kIncidentalFlags, spec.name) == 0;
}

bool names_files(const FlagSpec& spec) {
  return spec.type.kind == ValueKind::path || spec.name.ends_with("data-path") ||
         spec.name == "--train-data" || spec.name == "--valid-data";
}

/// Without --finetune, a --load of the folder to save to only asks for what happens anyway.
bool is_set(const Flags& flags, const FlagSpec& spec) {
  if (!flags.has(spec.name)) return false;
  return spec.name != "--load" || flags.has("--finetune") ||
         !same_folder(flags.text("--load"), flags.text("--save"));
}

std::string setting_of(const Flags& flags, const FlagSpec& spec) {
  if (!is_set(flags, spec)) return fmt::format("no {}", spec.name);
  std::vector<std::string> words{std::string(spec.name)};
  for (const std::string& value : flags.list(spec.name)) {
    const bool is_path = spec.type.kind == ValueKind::path;
    words.push_back(is_path ? (Path(value) / "").lexically_normal().parent_path().string() : value);
  }
  return join_words(words);
}

}  // namespace

bool same_folder(const Path& one, const Path& other) {
  return !one.empty() && !other.empty() && resolve_folder(one) == resolve_folder(other);
}

std::string run_difference(const Flags& saved, const Flags& given) {
  // On records it is then a matter of memory alone.
  const bool micro_batch_is_free = given.has("--global-batch-size") &&
                                   (given.has("--epochs") || given.has("--keep-last")) &&
                                   !given.has("--no-calculate-per-token-loss");
  for (const FlagSpec& spec : flag_table()) {
    if (!defines_run(spec) || (spec.name == "--micro-batch-size" && micro_batch_is_free)) continue;
    const std::string before = setting_of(saved, spec);
    const std::string now = setting_of(given, spec);
    if (before != now) return fmt::format("{}, and this one has {}", before, now);
  }
  return {};
}

bool differ_beyond_paths(const Flags& saved, const Flags& given) {
  return std::ranges::any_of(flag_table(), [&](const FlagSpec& spec) {
    if (!defines_run(spec)) return false;
    return names_files(spec) ? is_set(saved, spec) != is_set(given, spec)
                             : setting_of(saved, spec) != setting_of(given, spec);
  });
}

}  // namespace bevatron
