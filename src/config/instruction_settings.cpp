#include "config/instruction_settings.h"

#include "base/numbers.h"
#include "config/data_kinds.h"
#include "config/data_settings.h"
#include "config/model_settings.h"
#include "config/template_settings.h"
#include "config/vision_settings.h"
#include "data/sources/record_source.h"
#include "models/options.h"

namespace bevatron {
namespace {

void refuse_instruction_flags(const Flags& flags, bool image_model, Findings& findings) {
  for (const std::string_view flag :
       {"--epochs", "--keep-last", "--max-padding-length", "--sft-template"}) {
    const bool has_template = image_model || flags.has("--data-folder");
    if (flags.has(flag) && !(has_template && flag == "--sft-template")) {
      findings.problem("{} is for instruction tuning; add --dataset LLama-SFT, or remove it", flag);
    }
  }
}

void refuse_pretraining_flags(const Flags& flags, Findings& findings) {
  const auto refuse = [&](std::initializer_list<std::string_view> names, std::string_view advice) {
    for (const std::string_view flag : names) {
      if (flags.has(flag)) findings.problem("{} does not go with --dataset; {}", flag, advice);
    }
  };
  refuse({"--data-path", "--data-args-path", "--mock-data", "--split"},
         "name the files of records with --train-data and --valid-data");
  refuse({"--eod-mask-loss", "--reset-position-ids", "--reset-attention-mask"},
         "each record stands alone, and its answers are the loss, so remove it");
  refuse({"--dataloader-type", "--no-data-sharding", "--rampup-batch-size", "--train-samples"},
         "a run is --epochs or --train-iters of equal batches, reshuffled each epoch");
  findings.idle_without("preprocessed data", {"--data-cache-path"});
}

/// A sentence for each reason why records were left out.
std::vector<std::string> describe_dropped(const RecordFiles& files, int64_t max_tokens) {
  std::vector<std::string> lines;
  if (const FaultyRecords& dropped = files.too_long; dropped.count > 0) {
    lines.push_back(fmt::format(
        "dropped {} of more than {} tokens (the first is {}); --max-padding-length {} keeps all",
        format_count(dropped.count), max_tokens, dropped.first, dropped.longest));
  }
  if (const FaultyRecords& dropped = files.unanswered; dropped.count > 0) {
    lines.push_back(fmt::format("dropped {} with an empty answer (the first is {})",
                                format_count(dropped.count), dropped.first));
  }
  return lines;
}

std::shared_ptr<const EncodedRecords> read_part(const Flags& flags, size_t part,
                                                const ConversationEncoder& encoder,
                                                int64_t max_tokens, Findings& findings) {
  const std::vector<std::string> names = flags.list(kPartFlags[part]);
  RecordFiles files = encode_record_files({names.begin(), names.end()}, encoder, max_tokens);
  const EncodedRecords& kept = files.kept;
  const std::vector<std::string> dropped = describe_dropped(files, max_tokens);
  if (kept.size() == 0) {
    std::string reasons;
    for (const std::string& line : dropped) reasons += (reasons.empty() ? "" : ", and ") + line;
    fail("no {} records are left of {}: {}", kPartNames[part], flags.text(kPartFlags[part]),
         dropped.empty() ? "there are none in it; name a file of records" : reasons);
  }
  findings.note("{} records: {} of {} kept, with {} tokens, {} of them answers; the longest has {}",
                kPartNames[part], format_count(kept.size()),
                format_count(kept.size() + files.too_long.count + files.unanswered.count),
                format_count(kept.token_count()), format_count(kept.trained_count()),
                format_count(kept.longest()));
  for (const std::string& line : dropped) findings.warn("{} records: {}", kPartNames[part], line);
  if (files.unasked.count > 0) {
    findings.warn("{} records: kept {} with an empty prompt (the first is {})", kPartNames[part],
                  format_count(files.unasked.count), files.unasked.first);
  }
  return std::make_shared<const EncodedRecords>(std::move(files.kept));
}

/// What keeps a run with `layout` from going on where `saved` stopped; empty if nothing does.
std::string resume_obstacle(const std::optional<EpochLayout>& saved, const EpochLayout& layout) {
  if (!saved) return "it was not trained on instructions by bevatron";
  if (saved->global_batch != layout.global_batch) {
    return fmt::format("it had --global-batch-size {}, not {}; give that again",
                       saved->global_batch, layout.global_batch);
  }
  if (saved->keep_last != layout.keep_last) {
    return saved->keep_last ? "it had --keep-last; add that" : "it had no --keep-last; remove that";
  }
  if (saved->records == layout.records && saved->digest == layout.digest) return {};
  return fmt::format(
      "its {} training records are not these {}; give it the files, template and "
      "--max-padding-length that it had",
      format_count(saved->records), format_count(layout.records));
}

void resume_epochs(EpochLayout& layout, LoaderOrder& order, const Flags& flags,
                   const Source& source, Findings& findings) {
  const CheckpointInfo* saved = source.info();
  if (source.resumed() == nullptr) return;
  const TrainingState& state = *saved->training;
  const std::string obstacle = resume_obstacle(state.epochs, layout);
  const bool has_other_records = !state.epochs || state.epochs->digest != layout.digest;
  if (obstacle.empty() || (has_other_records && flags.has("--new-data"))) {
    order = state.order.value_or(order);
    layout.first_iteration =
        obstacle.empty() ? state.epochs->first_iteration : state.progress.iteration;
  } else if (flags.command() == Command::train && !flags.has("--skip-train") &&
             state.progress.iteration > 0) {
    findings.problem(
        "the run in {} cannot be resumed: {}. {}--finetune starts a new run from its weights",
        saved->folder.string(), obstacle,
        has_other_records ? "--new-data goes on with a first epoch of these records, and " : "");
  }
}

/// Reads and tokenizes the files of the `wanted` parts, unless there is a problem already, and says
/// what was kept and dropped. Nothing without --dataset.
std::optional<InstructionData> read_instructions(const Flags& flags, const Vocabulary& vocabulary,
                                                 const CheckpointInfo* saved, int64_t max_tokens,
                                                 const PerPart<bool>& wanted, Findings& findings) {
  if (!reads_instructions(flags)) {
    refuse_instruction_flags(flags, is_image_model(flags, saved), findings);
    return std::nullopt;
  }
  refuse_pretraining_flags(flags, findings);
  const auto is_absent = [&](const std::string& file) {
    return findings.does_without(file, "every record is taken to have the full length");
  };
  for (const std::string_view flag : kPartFlags) {
    if (std::ranges::any_of(flags.list(flag), is_absent)) return InstructionData{};
  }
  if (vocabulary.assumed) return InstructionData{};
  const auto format = read_chat_template(flags, vocabulary, saved, true, findings);
  InstructionData data;
  if (!format || !findings.clean()) return data;

  data.format = *format;
  const ConversationEncoder encoder(data.format, *vocabulary.tokenizer);
  for (size_t part = 0; part < wanted.size(); ++part) {
    if (!wanted[part] || !flags.has(kPartFlags[part])) continue;
    try {
      data.parts[part] = read_part(flags, part, encoder, max_tokens, findings);
    } catch (const Error& error) {
      findings.failure(error.what());
    }
  }
  return data;
}

/// Lays the training records out in epochs, and gives `schedule` its length. A resumed run takes
/// over its saved `order`, and must find the records and the batch size that it had.
void plan_epochs(InstructionData& data, RunSchedule& schedule, LoaderOrder& order,
                 const Flags& flags, const Source& source, Findings& findings) {
  findings.at_most_one_of({"--epochs", "--train-iters"});
  if (!flags.has("--epochs") && !flags.has("--train-iters") && !flags.has("--skip-train")) {
    findings.missing("--epochs", "give it, or --train-iters");
  }
  if (schedule.curriculum) {
    findings.problem("a curriculum would cut records short; disable it in --deepspeed_config");
  }
  schedule.epochs = Epochs{.counted = flags.has("--epochs")};
  EpochLayout& layout = data.layout;
  layout = {.global_batch = schedule.global_batch, .keep_last = flags.has("--keep-last")};
  const auto& records = data.parts[static_cast<size_t>(Part::train)];
  if (!records) return;
  layout.records = records->size();
  layout.digest = records->digest();
  resume_epochs(layout, order, flags, source, findings);

  const int64_t iterations = layout.iterations(order.dp_size);
  if (iterations == 0) {
    findings.problem("the {} training records do not fill a global batch of {}; add --keep-last",
                     layout.records, layout.global_batch);
    return;
  }
  schedule.epochs->iterations = iterations;
  if (flags.command() != Command::batches || flags.has("--resumed")) {
    schedule.epochs->first_iteration = layout.first_iteration.value_or(0);
  }
  if (const auto epochs = flags.integer("--epochs")) {
    schedule.train_iters = schedule.epochs->first_iteration + *epochs * iterations;
  }
  const int64_t left_out = layout.records - iterations * layout.global_batch;
  findings.note(
      "iterations per epoch: {}{}", format_count(iterations),
      left_out > 0
          ? fmt::format("; records left out of each, for want of --keep-last: {}", left_out)
          : "");
}

}  // namespace

bool reads_instructions(const Flags& flags) {
  return flags.has("--dataset") || flags.is_faulty("--dataset");
}

int64_t read_record_length(const Flags& flags, const CheckpointInfo* saved, Findings& findings) {
  for (const std::string_view flag : {"--max-padding-length", "--seq-length"}) {
    if (flags.has(flag)) return *flags.integer(flag);
  }
  if (const auto positions = flags.integer("--max-position-embeddings")) return *positions;
  if (saved != nullptr) return default_sequence_length(saved->model);
  findings.missing("--max-padding-length", "give the most tokens that a record may have");
  return 0;
}

std::shared_ptr<const DataSource> read_record_source(const DataRequest& request, RunData& data) {
  const Flags& flags = request.flags;
  RunSchedule* schedule = request.schedule;
  // A run's epochs come from its training records, whichever part is read.
  const PerPart<bool> wanted =
      schedule != nullptr ? PerPart<bool>{!flags.has("--skip-train"), true, true} : request.wanted;
  auto records = read_instructions(flags, request.vocabulary, request.source.info(),
                                   request.seq_length, wanted, request.findings);
  if (!records) return nullptr;
  if (schedule != nullptr)
    plan_epochs(*records, *schedule, data.text.order, flags, request.source, request.findings);
  return record_source(std::move(*records));
}

}  // namespace bevatron
