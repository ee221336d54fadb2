#include "config/findings.h"

#include <algorithm>

#include "config/flags/flag_table.h"
#include "config/flags/suggestions.h"
#include "config/flags/words.h"

namespace bevatron {
namespace {

constexpr std::string_view kNeedlessToPlan[] = {
    "--data-path",     "--train-data",      "--lr", "--epochs", "--train-iters",
    "--save-interval", "--micro-batch-size"};

/// One line for each reason why some of the given flags do nothing.
std::vector<std::string> no_effect_notes(const Flags& flags) {
  struct Idle {
    std::string reason;
    std::vector<std::string> names;
  };
  std::vector<Idle> groups;
  for (const Flags::Given& given : flags.given()) {
    const FlagSpec& spec = *given.spec;
    std::string reason;
    if (!spec.commands.contains(flags.command())) {
      reason = fmt::format("`bevatron {}` has no use for it", spec_of(flags.command()).name);
    } else if (spec.treatment == Treatment::no_effect) {
      reason = spec.help;
    } else {
      continue;
    }
    auto group = std::ranges::find(groups, reason, &Idle::reason);
    if (group == groups.end()) group = groups.insert(group, {.reason = reason});
    group->names.push_back(given.spelling);
  }
  std::vector<std::string> notes;
  notes.reserve(groups.size());
  for (const Idle& group : groups) {
    notes.push_back(fmt::format("no effect: {} ({})", join_words(group.names, ", "), group.reason));
  }
  return notes;
}

}  // namespace

Findings::Findings(const Flags& flags)
    : flags_(flags), problems_(flags.problems()), notes_(no_effect_notes(flags)) {}

Findings Findings::apart(const Flags& flags) {
  Findings findings(flags);
  findings.problems_.clear();
  findings.notes_.clear();
  return findings;
}

void Findings::missing(std::string_view flag, std::string_view advice) {
  if (flags_.is_faulty(flag)) return;
  const std::string_view joint = advice.empty() ? "" : "; ";
  if (flags_.command() == Command::plan && std::ranges::count(kNeedlessToPlan, flag) > 0) {
    warn("training will need {}{}{}", flag, joint, advice);
  } else {
    problem("{} is missing{}{}", flag, joint, advice);
  }
}

bool Findings::does_without(const Path& path, std::string_view instead) {
  std::error_code ignored;
  if (flags_.command() != Command::plan || std::filesystem::exists(path, ignored)) return false;
  warn("{} does not exist; {}", path.string(), instead);
  return true;
}

void Findings::at_most_one_of(std::initializer_list<std::string_view> names) {
  std::vector<std::string> given;
  for (const std::string_view name : names) {
    if (flags_.has(name)) given.emplace_back(name);
  }
  if (given.size() > 1) problem("{} exclude each other; keep one", join_words(given, " and "));
}

void Findings::idle_without(std::string_view requirement,
                            std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    if (flags_.has(name)) warn("{} has no effect without {}", name, requirement);
  }
}

void Findings::failure(std::string text) {
  // A reader that calls back into the checks hands on what they have thrown.
  if (!clean() && text.find(summary()) != std::string::npos) return;
  failures_.push_back(std::move(text));
}

void Findings::stop(std::string text) {
  failure(std::move(text));
  throw_all();
}

void Findings::finish(const Log& log) const {
  if (!clean()) throw_all();
  for (const std::string& text : notes_) log.info("{}", text);
  for (const std::string& text : warnings_) log.warn("{}", text);
}

std::string Findings::summary() const {
  std::vector<std::string> all;
  for (const std::vector<std::string>* texts : {&problems_, &failures_}) {
    for (const std::string& text : *texts) {
      if (std::ranges::count(all, text) == 0) all.push_back(text);
    }
  }
  return all.size() == 1 ? all[0]
                         : fmt::format("{} problems:\n  {}", all.size(), join_words(all, "\n  "));
}

void Findings::throw_all() const {
  if (problems_.empty()) throw Error(summary());
  const std::string advice = advice_on_obstacles(flags_);
  throw UsageError(summary() + (advice.empty() ? "" : "\n") + advice);
}

}  // namespace bevatron
