#include "config/question_settings.h"

#include "base/numbers.h"
#include "config/data_settings.h"
#include "config/template_settings.h"
#include "data/questions/question_data.h"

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

std::vector<QuestionData::Member> read_sets(const PretrainingDataConfig& data, const Path& folder,
                                            Part part, const QuestionEncoder& encoder,
                                            Findings& findings) {
  const std::string_view part_name = kPartNames[static_cast<size_t>(part)];
  const Blend& blend = data.blend;
  std::vector<QuestionData::Member> sets;
  for (size_t index = 0; index < blend.prefixes.size(); ++index) {
    const std::string name = blend.prefixes[index];
    const std::string pattern =
        folder / name / (name + (part == Part::train ? "_QA_train*.json" : "_QA_dev.json"));
    const std::vector<Path> files = question_files(folder, name, part);
    QuestionSet set(name, files, encoder, data.seq_length);
    if (set.unanswered() > 0) {
      findings.warn("{} records of {}: dropped {} with no answer", part_name, name,
                    format_count(set.unanswered()));
    }
    if (set.size() == 0) {
      const std::string fault =
          fmt::format("--data-path names the set {}, but {} {}", name, pattern,
                      files.empty() ? "does not exist" : "holds no record with an answer");
      if (part == Part::train) fail("{}; check --data-folder and the name", fault);
      findings.warn("{}, so the set takes no part in validation", fault);
      continue;
    }
    findings.note("{} records of {}: {}, with {} tokens", part_name, name, format_count(set.size()),
                  format_count(set.token_count()));
    if (set.cut() > 0) {
      findings.warn("{} records of {}: {} lose part of their question or answer to --seq-length {}",
                    part_name, name, format_count(set.cut()), data.seq_length);
    }
    const double weight = blend.weights.empty() ? set.size() : blend.weights[index];
    sets.push_back({std::move(set), weight});
  }
  return sets;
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

void read_question_data(PretrainingDataConfig& data, const Flags& flags,
                        const Vocabulary& vocabulary, const CheckpointInfo* saved,
                        const std::optional<RetroConfig>& retro, const PerPart<bool>& wanted,
                        Findings& findings) {
  if (!flags.has("--data-folder")) {
    if (flags.has("--answer-loss-only") && !flags.has("--dataset")) {
      findings.problem("--answer-loss-only needs records with answers; add --data-folder");
    }
    findings.idle_without("--data-folder", {"--ft_neighbours"});
    return;
  }
  refuse_other_sources(flags, findings);
  const Path folder = flags.text("--data-folder");
  if (findings.does_without(folder, "every record is taken to have the full length") ||
      vocabulary.assumed) {
    return;
  }
  const auto format = read_question_template(flags, vocabulary, saved, findings);
  if (!format || !findings.clean()) return;

  QuestionData questions{.format = *format, .answer_loss_only = flags.has("--answer-loss-only")};
  if (retro && retro->attention_gate != 0) {
    questions.neighbour_tokens = kRecordChunks * retro->tokens_per_chunk();
    findings.warn(
        "the neighbours of a question are all token 0, so the encoder learns nothing of use; "
        "--retro-attention-gate 0 leaves it out");
  }
  const auto [train, valid, test] = wanted;
  const bool held_out = valid || test;
  try {
    const QuestionEncoder encoder(*format, *vocabulary.tokenizer);
    if (train) questions.train = read_sets(data, folder, Part::train, encoder, findings);
    if (held_out) questions.held_out = read_sets(data, folder, Part::valid, encoder, findings);
    if (held_out && !train && questions.held_out.empty()) {
      fail("--data-folder {} has no NAME/NAME_QA_dev.json with records for the sets of --data-path",
           folder.string());
    }
  } catch (const Error& error) {
    findings.failure(error.what());
  }
  data.questions = std::make_shared<const QuestionData>(std::move(questions));
}

}  // namespace bevatron
