#include "config/question_settings.h"

#include "base/numbers.h"
#include "config/data_kinds.h"
#include "config/data_settings.h"
#include "config/instruction_settings.h"
#include "config/template_settings.h"
#include "data/sources/question_source.h"

namespace bevatron {
namespace {

/// A record has a chunk for its prompt and one for its answer.
constexpr int64_t kRecordChunks = 2;

void refuse_other_sources(const Flags& flags, Findings& findings) {
  for (const std::string_view flag :
       {"--dataset", "--mock-data", "--train-data-path", "--valid-data-path", "--test-data-path"}) {
    if (flags.has(flag)) {
      findings.problem("{} does not go with --data-folder; name its sets with --data-path", flag);
    }
  }
  findings.idle_without("preprocessed data", {"--split"});
}

/// Whether the run that goes on began when over-long records were cut, and not dropped.
bool keeps_cut_records(const Flags& flags, const Source& source) {
  const TrainingState* state = flags.command() == Command::eval ? nullptr : source.resumed();
  return state != nullptr && (!state->data || state->data->megatron_questions.value_or(false));
}

struct SetReader {
  const PretrainingDataConfig& data;
  Path folder;
  const QuestionEncoder& encoder;
  bool cuts = false;
  Findings& findings;

  /// Unless they are `required`, sets without records are passed over.
  std::vector<QuestionData::Member> read(Part part, bool required) const {
    const Blend& blend = data.blend;
    std::vector<QuestionData::Member> sets;
    for (size_t index = 0; index < blend.prefixes.size(); ++index) {
      const std::string name = blend.prefixes[index];
      QuestionSet set(name, question_files(folder, name, part), encoder, data.seq_length);
      const QuestionSet in_use = cuts ? set.with_cut_records() : set;
      if (in_use.size() == 0) {
        if (required) fail("{}", why_empty(set, part));
        findings.warn("{}. The set takes no part in validation", why_empty(set, part));
        continue;
      }
      report(set, in_use, kPartNames[static_cast<size_t>(part)]);
      sets.push_back({std::move(set)});
      if (!blend.weights.empty()) sets.back().weight = blend.weights[index];
    }
    return sets;
  }

  std::string why_empty(const QuestionSet& set, Part part) const {
    const std::string& name = set.name();
    const std::string pattern =
        folder / name / (name + (part == Part::train ? "_QA_train*.json" : "_QA_dev.json"));
    if (set.too_long() > 0) {
      return fmt::format("no record of {} fits --seq-length {}; --seq-length {} keeps all", pattern,
                         data.seq_length, set.length_for_all());
    }
    return fmt::format(
        "--data-path names the set {}, but {} {}; check --data-folder and the name", name, pattern,
        question_files(folder, name, part).empty() ? "does not exist"
                                                   : "holds no record with an answer");
  }

  void report(const QuestionSet& set, const QuestionSet& in_use, std::string_view part) const {
    const std::string records = fmt::format("{} records of {}", part, set.name());
    findings.note("{}: {}, with {} tokens", records, format_count(in_use.size()),
                  format_count(in_use.token_count()));
    if (set.unanswered() > 0) {
      findings.warn("{}: dropped {} with no answer", records, format_count(set.unanswered()));
    }
    if (set.too_long() == 0) return;
    if (cuts) {
      findings.warn(
          "{}: {} lose part of their question or answer to --seq-length {}, as they have since "
          "this run began; a new run drops them",
          records, format_count(set.too_long()), data.seq_length);
    } else {
      findings.warn("{}: dropped {} of more than {} tokens; --seq-length {} keeps all", records,
                    format_count(set.too_long()), data.seq_length, set.length_for_all());
    }
  }
};

/// Training on blank neighbours unlearns retrieval, so a new run must ask for it.
void check_open_gate(const RetroConfig& retro, const Flags& flags, const Source& source,
                     Findings& findings) {
  constexpr std::string_view kFact =
      "the neighbours of a question are all token 0, so the encoder learns nothing of use; "
      "--retro-attention-gate 0 leaves it out";
  if (flags.command() == Command::train && !flags.has("--skip-train") &&
      !flags.has("--retro-attention-gate") && source.resumed() == nullptr) {
    findings.problem("{}, and --retro-attention-gate {} trains it all the same, as Megatron does",
                     kFact, retro.attention_gate);
  } else {
    findings.warn("{}", kFact);
  }
}

}  // namespace

std::optional<ChatTemplate> read_question_template(const Flags& flags, const Vocabulary& vocabulary,
                                                   const CheckpointInfo* saved,
                                                   Findings& findings) {
  if (flags.has("--sft-template") || (saved != nullptr && saved->chat_template)) {
    return read_chat_template(flags, vocabulary, saved, true, findings);
  }
  findings.note("chat format: retro (built in; --sft-template replaces its wording)");
  return built_in_template("retro");
}

std::shared_ptr<const DataSource> read_question_source(const DataRequest& request, RunData& data) {
  const Flags& flags = request.flags;
  const Vocabulary& vocabulary = request.vocabulary;
  const Source& source = request.source;
  const std::optional<RetroConfig>& retro = request.retro;
  Findings& findings = request.findings;
  if (!flags.has("--data-folder")) {
    if (flags.has("--answer-loss-only") && !reads_instructions(flags)) {
      findings.problem("--answer-loss-only needs records with answers; add --data-folder");
    }
    findings.idle_without("--data-folder", {"--ft_neighbours"});
    return nullptr;
  }
  refuse_other_sources(flags, findings);
  const Path folder = flags.text("--data-folder");
  if (findings.does_without(folder, "every record is taken to have the full length") ||
      vocabulary.assumed) {
    return nullptr;
  }
  const auto format = read_question_template(flags, vocabulary, source.info(), findings);
  if (!format || !findings.clean()) return nullptr;

  QuestionData questions{.format = *format, .answer_loss_only = flags.has("--answer-loss-only")};
  if (retro && retro->attention_gate != 0) {
    questions.neighbour_tokens = kRecordChunks * retro->tokens_per_chunk();
    check_open_gate(*retro, flags, source, findings);
  }
  const auto [train, valid, test] = request.wanted;
  try {
    const QuestionEncoder encoder(*format, *vocabulary.tokenizer);
    const SetReader sets{data.text, folder, encoder, keeps_cut_records(flags, source), findings};
    if (train) questions.train = sets.read(Part::train, true);
    // A loss that is the command's result must cover every set that was named.
    if (valid || test)
      questions.held_out = sets.read(Part::valid, flags.command() == Command::eval);
    if (!train && (valid || test) && questions.held_out.empty()) {
      fail("--data-folder {} has no NAME/NAME_QA_dev.json with records for the sets of --data-path",
           folder.string());
    }
  } catch (const Error& error) {
    findings.failure(error.what());
  }
  return question_source(std::move(questions));
}

}  // namespace bevatron
