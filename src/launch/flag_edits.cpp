#include "launch/flag_edits.h"

#include <algorithm>
#include <cstdlib>

#include "base/numbers.h"
#include "config/flags/flag_table.h"
#include "config/flags/value_type.h"
#include "config/flags/words.h"

namespace bevatron {
namespace {

/// Flags that say one thing in different ways. Setting one removes the script's others.
constexpr std::string_view kRivals[] = {
    "--fp16 --bf16",
    "--train-iters --train-samples --epochs",
    "--lr-decay-iters --lr-decay-samples",
    "--lr-warmup-iters --lr-warmup-samples --lr-warmup-fraction",
    "--data-path --data-args-path --mock-data --train-data-path",
};

const FlagSpec* spec_of(const FlagWords& flag) { return find_flag(flag.spelling, Command::train); }

bool takes_paths(const FlagWords& flag) {
  const FlagSpec* spec = spec_of(flag);
  return spec != nullptr && spec->type.kind == ValueKind::path;
}

bool takes_one_word(const FlagWords& flag) { return spec_of(flag)->type.max_words == 1; }

/// A data set is named by the prefix of its files.
bool names_something(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored) ||
         std::filesystem::exists(path.string() + ".idx", ignored);
}

/// How many of the words, from the first, are the pieces of one existing path.
size_t pieces_of_path(std::span<const std::string> words) {
  constexpr size_t kMostPieces = 16;
  for (size_t count = std::min(words.size(), kMostPieces); count > 1; --count) {
    if (names_something(join_words(words.first(count)))) return count;
  }
  return 1;
}

void rejoin_paths(FlagWords& flag, const Log& log) {
  if (!takes_paths(flag)) return;
  Words joined;
  for (std::span<const std::string> rest = flag.values; !rest.empty();) {
    // A stray option is no part of a path, and must stay an error.
    const bool all_one_path = takes_one_word(flag) && rest.size() > 1 &&
                              rest.back().find('/') != std::string::npos &&
                              !rest[1].starts_with('/') && !rest[1].starts_with('-');
    const size_t count = all_one_path ? rest.size() : pieces_of_path(rest);
    joined.push_back(join_words(rest.first(count)));
    rest = rest.subspan(count);
    if (count == 1) continue;
    log.warn("the script leaves a path with spaces unquoted; {} is read as '{}'", flag.spelling,
             joined.back());
  }
  flag.values = std::move(joined);
}

/// The quotes around --set's flags have kept the shell from doing this.
void expand_home(FlagWords& flag) {
  const char* home = std::getenv("HOME");
  if (!takes_paths(flag) || home == nullptr) return;
  for (std::string& value : flag.values) {
    if (value == "~" || value.starts_with("~/")) value.replace(0, 1, home);
  }
}

/// Where the script has changed folder, a path in --set still means what it did at the prompt.
void anchor_paths(FlagWords& flag, const Path& start_folder) {
  if (!takes_paths(flag) || start_folder == std::filesystem::current_path()) return;
  for (std::string& value : flag.values) {
    const bool is_output = takes_one_word(flag) && !value.empty() && !names_something(value);
    if (is_output || names_something(start_folder / value)) value = start_folder / value;
  }
}

size_t remove_flag(std::vector<FlagWords>& flags, std::string_view name) {
  return std::erase_if(flags, [&](const FlagWords& flag) { return flag.is(name); });
}

void remove_rivals(std::vector<FlagWords>& flags, const FlagWords& winner, const Log& log) {
  const auto remove = [&](std::string_view names) {
    for (const std::string_view name : split_words(names)) {
      if (remove_flag(flags, name) == 0) continue;
      log.info("--set's {} takes the place of the script's {}", winner.spelling, name);
    }
  };
  const auto is_among = [&](std::string_view names) {
    return std::ranges::any_of(split_words(names), [&](auto name) { return winner.is(name); });
  };
  for (const std::string_view group : kRivals) {
    if (is_among(group)) remove(group);
  }
  if (winner.is("--global-batch-size")) remove("--step-batch-size-schedule");
  if (winner.is("--step-batch-size-schedule")) remove("--global-batch-size --rampup-batch-size");
  // These three give all parts of the data.
  if (is_among("--data-path --data-args-path --mock-data")) {
    remove("--valid-data-path --test-data-path");
  }
}

std::optional<int64_t> last_count(const std::vector<FlagWords>& flags, std::string_view name) {
  std::optional<int64_t> count;
  for (const FlagWords& flag : flags) {
    if (flag.is(name)) count = parse_integer(join_words(flag.values));
  }
  return count;
}

/// The rate's schedule must be in the unit of the run's length, which --set may have changed.
void restate_schedule(std::vector<FlagWords>& flags, const std::vector<FlagWords>& overrides,
                      const Log& log) {
  const bool in_iterations = last_count(overrides, "--train-iters").has_value();
  if (!in_iterations && !last_count(overrides, "--train-samples")) return;
  const int64_t batch = last_count(overrides, "--global-batch-size")
                            .value_or(last_count(flags, "--global-batch-size").value_or(0));
  if (batch < 1) return;
  for (const std::string_view stem : {"--lr-decay", "--lr-warmup"}) {
    const std::string from = fmt::format("{}-{}", stem, in_iterations ? "samples" : "iters");
    const std::string to = fmt::format("{}-{}", stem, in_iterations ? "iters" : "samples");
    const int64_t count = last_count(flags, from).value_or(-1);
    // What is out of range is left to the trainer's own check.
    if (count < 0 || count > INT64_MAX / 2 / batch) continue;
    const int64_t restated = in_iterations ? ceil_div(count, batch) : count * batch;
    remove_flag(flags, from);
    flags.push_back({to, {std::to_string(restated)}});
    log.info("the script's {} {} becomes {} {}, at {} samples a step", from, count, to, restated,
             batch);
  }
}

Words flatten(const std::vector<FlagWords>& flags) {
  Words words;
  for (const FlagWords& flag : flags) flag.append_to(words);
  return words;
}

}  // namespace

bool FlagWords::is(std::string_view name) const {
  const FlagSpec* spec = spec_of(*this);
  return spec != nullptr ? spec == find_flag(name, Command::train) : same_spelling(spelling, name);
}

void FlagWords::append_to(Words& words) const {
  const bool must_attach = !values.empty() && is_flag(values[0]);
  if (!spelling.empty()) words.push_back(must_attach ? spelling + "=" + values[0] : spelling);
  words.insert(words.end(), values.begin() + (must_attach ? 1 : 0), values.end());
}

std::vector<FlagWords> group_flags(std::span<const std::string> words) {
  std::vector<FlagWords> flags;
  for (const std::string& word : words) {
    if (is_flag(word)) {
      const size_t equals = word.find('=');
      flags.push_back({word.substr(0, equals)});
      if (equals != std::string::npos) flags.back().values.push_back(word.substr(equals + 1));
    } else {
      if (flags.empty()) flags.emplace_back();
      flags.back().values.push_back(word);
    }
  }
  return flags;
}

Words without_flags(const Words& words, std::initializer_list<std::string_view> names) {
  std::vector<FlagWords> flags = group_flags(words);
  for (const std::string_view name : names) remove_flag(flags, name);
  return flatten(flags);
}

Words edit_flags(Words words, const RunOptions& options, const Log& log) {
  std::erase(words, "\r");
  for (std::string& word : words) std::erase(word, '\r');
  std::vector<FlagWords> flags = group_flags(words);
  for (const std::string& name : options.unset) {
    if (remove_flag(flags, name) == 0) log.warn("--unset {}: the script passes no such flag", name);
  }
  std::vector<FlagWords> overrides = group_flags(options.set);
  for (FlagWords& flag : overrides) {
    remove_flag(flags, flag.spelling);
    remove_rivals(flags, flag, log);
    expand_home(flag);
    anchor_paths(flag, options.start_folder);
  }
  restate_schedule(flags, overrides, log);
  for (FlagWords& flag : flags) rejoin_paths(flag, log);
  if (!overrides.empty()) flags.push_back({"--overrides"});
  flags.insert(flags.end(), overrides.begin(), overrides.end());
  return flatten(flags);
}

}  // namespace bevatron
