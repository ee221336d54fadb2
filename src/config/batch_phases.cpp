#include "config/batch_phases.h"

#include <algorithm>
#include <cctype>
#include <cmath>

#include "base/text.h"
#include "config/flags/value_type.h"
#include "config/flags/words.h"

namespace bevatron {
namespace {

constexpr std::string_view kPhasesFlag = "--step-batch-size-schedule";

/// A number such as 2.4B, rounded down as Megatron does.
std::optional<int64_t> parse_scaled_count(std::string_view word) {
  constexpr std::string_view kSuffixes = "KMBT";
  if (word.empty()) return std::nullopt;
  double scale = 1;
  const auto last = static_cast<char>(std::toupper(static_cast<unsigned char>(word.back())));
  if (const size_t suffix = kSuffixes.find(last); suffix != kSuffixes.npos) {
    scale = std::pow(1000.0, suffix + 1);
    word.remove_suffix(1);
  }
  const double count = parse_real(word).value_or(-1) * scale;
  return count >= 0 && count <= 1e18 ? std::optional(static_cast<int64_t>(count)) : std::nullopt;
}

std::vector<BatchPhase> parse_batch_phases(std::string_view text, int64_t seq_length) {
  std::vector<BatchPhase> phases;
  for (const std::string_view entry : split_words(text, " ,\t\n\"'")) {
    const size_t colon = entry.find(':');
    const auto tokens = parse_scaled_count(entry.substr(0, colon));
    const auto size = parse_scaled_count(colon == entry.npos ? "" : entry.substr(colon + 1));
    if (!tokens || !size) fail("{} is not TOKENS:BATCH, such as 2.4B:512", excerpt(entry));
    if (*size < 1 || static_cast<double>(*size) > kMaxBatch)
      fail("the batch of {} must be from 1 to {}", excerpt(entry), kMaxBatch);
    phases.push_back({*tokens / seq_length, *size});
  }
  std::ranges::sort(phases, {}, &BatchPhase::first_sample);
  if (phases.empty() || phases.front().first_sample != 0)
    fail("the first steps have no batch; add an entry 0:BATCH");
  if (const auto twin = std::ranges::adjacent_find(phases, {}, &BatchPhase::first_sample);
      twin != phases.end()) {
    fail(
        "two entries begin at sample {}, since thresholds count tokens and a sample has {}; "
        "remove one",
        twin->first_sample, seq_length);
  }
  return phases;
}

}  // namespace

std::vector<BatchPhase> read_batch_phases(const Flags& flags, int64_t seq_length,
                                          Findings& findings) {
  if (!flags.has(kPhasesFlag) || seq_length < 1) return {};
  findings.at_most_one_of({kPhasesFlag, "--rampup-batch-size", "--decrease-batch-size-if-needed"});
  const std::string text = join_words(flags.list(kPhasesFlag));
  try {
    return parse_batch_phases(text, seq_length);
  } catch (const Error& error) {
    findings.problem("{} {}: {}", kPhasesFlag, excerpt(text), error.what());
    return {};
  }
}

void check_batch_phases(const RunSchedule& schedule, int64_t consumed, int64_t round,
                        std::string_view what, Findings& findings) {
  const std::vector<BatchPhase>& phases = schedule.phases;
  for (size_t k = 0; k < phases.size(); ++k) {
    const bool is_past = k + 1 < phases.size() && phases[k + 1].first_sample <= consumed;
    if (is_past || phases[k].size % round == 0) continue;
    findings.problem("{} has a batch of {}, which is not a multiple of {}; make it one of {}",
                     kPhasesFlag, phases[k].size, what, round);
    return;
  }
}

}  // namespace bevatron
