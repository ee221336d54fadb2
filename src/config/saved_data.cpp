#include "config/saved_data.h"

#include "config/data_settings.h"
#include "config/schedule_settings.h"
#include "data/sources/data_survey.h"
#include "train/resume.h"

namespace bevatron {
namespace {

/// Null unless the saved command trained on text that can still be read.
std::optional<DataHistory> survey_saved_command(const Flags& saved, const TrainingState& state,
                                                std::optional<int64_t> planned) {
  if (!planned) return std::nullopt;
  try {
    Findings findings(saved);
    PretrainingDataConfig data = read_data(saved, {}, state.seq_length, findings);
    data.order = state.order.value_or(data.order);
    if (!findings.clean()) return std::nullopt;
    return DataSurvey::history_of(*text_source(saved, data), data, {*planned});
  } catch (const Error&) {
    return std::nullopt;
  }
}

DataHistory assume_history(const TrainingState& state, std::optional<int64_t> planned) {
  if (state.flags.empty()) return {.facts = order_facts(state.seed, state.seq_length, state.order)};
  const Flags saved(Command::train, state.flags);
  if (auto history = survey_saved_command(saved, state, planned)) return *std::move(history);
  return {.facts = order_facts(*saved.integer("--seed"), state.seq_length, state.order)};
}

}  // namespace

std::optional<int64_t> planned_length(const TrainingState& state) {
  if (state.data || state.epochs) return std::nullopt;
  if (state.flags.empty()) return state.planned_samples;
  try {
    const Flags saved(Command::train, state.flags);
    Findings findings(saved);
    const RunSchedule schedule =
        read_run_schedule(saved, read_deepspeed_file(saved, findings), state.seq_length,
                          state.order.value_or(LoaderOrder{}).dp_size, findings);
    if (!findings.clean()) return std::nullopt;
    return schedule.requested_samples()[static_cast<size_t>(Part::train)];
  } catch (const Error&) {
    return std::nullopt;
  }
}

void read_data_change(LoadConfig& load, const Flags& flags, const Source& source) {
  load.new_data = flags.has("--new-data");
  const TrainingState* state = source.resumed();
  if (state != nullptr && !state->data && flags.command() != Command::plan) {
    load.planned_samples = planned_length(*state);
    load.assumed_history = assume_history(*state, load.planned_samples);
  }
}

void check_same_tokens(const Flags& flags, const Source& source, const Vocabulary& vocabulary,
                       Findings& findings) {
  const TrainingState* state = source.resumed();
  if (state == nullptr || state->progress.samples == 0 || !vocabulary.tokenizer ||
      vocabulary.assumed || !names_tokenizer(flags) || flags.has("--new-data") ||
      flags.has("--skip-train")) {
    return;
  }
  const std::optional<TokenizerSpec>& saved = source.info()->tokenizer;
  if (!saved ||
      vocabulary_digest(*make_tokenizer(*saved)) == vocabulary_digest(*vocabulary.tokenizer)) {
    return;
  }
  findings.problem(
      "the tokenizer that is given has other tokens than the one of the run in {}; leave its flags "
      "out to use that one, or add --new-data to go on with this",
      source.info()->folder.string());
}

std::shared_ptr<const DataHistory> history_to_resume(const Flags& flags, const Source& source,
                                                     const DataSource& data,
                                                     const DataSettings& settings,
                                                     int64_t samples) {
  if (source.resumed() == nullptr) return nullptr;
  LoadConfig load;
  read_data_change(load, flags, source);
  return std::make_shared<const DataHistory>(resume_history(
      *source.info(), load,
      DataSurvey::history_of(data, settings, {load.planned_samples.value_or(samples)})));
}

}  // namespace bevatron
