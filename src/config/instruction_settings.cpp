#include "config/instruction_settings.h"

#include "base/numbers.h"
#include "config/data_kinds.h"
#include "config/data_settings.h"
#include "config/flags/value_type.h"
#include "config/model_settings.h"
#include "config/objective_settings.h"
#include "config/record_settings.h"
#include "config/template_settings.h"
#include "config/vision_settings.h"
#include "data/io/indexed_dataset.h"
#include "data/sources/record_source.h"
#include "models/options.h"

namespace bevatron {
namespace {

bool is_pattern(std::string_view word) { return word.find_first_of("*?[") != word.npos; }

/// Whether a word of --train-data is no prefix of preprocessed data, no weight and no image data.
bool names_records(const std::string& word) {
  const Path path = word;
  if (find_dataset(path) || path.extension() == ".yaml" || path.extension() == ".yml") return false;
  std::error_code ignored;
  if (exists(path, ignored)) return !exists(path / ".nv-meta", ignored) && !parse_real(word);
  return word == "-" || is_pattern(word) || path.extension() == ".json" ||
         path.extension() == ".jsonl" || path.extension() == ".parquet" ||
         path.extension() == ".csv";
}

void refuse_instruction_flags(const Flags& flags, bool image_model, Findings& findings) {
  for (const std::string_view flag :
       {"--epochs", "--keep-last", "--max-padding-length", "--columns", "--ignore-columns",
        "--sft-template", "--chat-template-kwargs"}) {
    const bool has_template = image_model || flags.has("--data-folder");
    if (flag == "--max-padding-length" && flags.has("--dataset")) {
      findings.idle_without("records", {flag});  // Pai-Megatron-Patch's scripts always give it.
    } else if (flags.has(flag) && (!has_template || flag.find("-template") == flag.npos)) {
      findings.problem(
          "{} is for instruction tuning; give --train-data a file of records, or remove it", flag);
    }
  }
}

void refuse_pretraining_flags(const Flags& flags, Findings& findings) {
  const auto refuse = [&](std::initializer_list<std::string_view> names, std::string_view advice) {
    for (const std::string_view flag : names) {
      if (flags.has(flag)) findings.problem("{} does not go with records; {}", flag, advice);
    }
  };
  refuse({"--data-path", "--data-args-path", "--mock-data"},
         "name the files of records with --train-data and --valid-data");
  refuse({"--eod-mask-loss", "--reset-position-ids", "--reset-attention-mask"},
         "each record stands alone, and its answers are the loss, so remove it");
  refuse({"--dataloader-type", "--no-data-sharding", "--rampup-batch-size", "--train-samples",
          "--step-batch-size-schedule"},
         "a run is --epochs or --train-iters of equal batches, reshuffled each epoch");
  findings.idle_without("preprocessed data", {"--data-cache-path"});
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

/// Reads and tokenizes the files of the `wanted` parts, unless there is a problem already. Nothing
/// unless the flags name records.
std::optional<InstructionData> read_instructions(const DataRequest& request,
                                                 const PerPart<bool>& wanted) {
  const Flags& flags = request.flags;
  Findings& findings = request.findings;
  const CheckpointInfo* saved = request.source.info();
  if (!reads_instructions(flags)) {
    if (!flags.has("--sft"))
      refuse_instruction_flags(flags, is_image_model(flags, saved), findings);
    return std::nullopt;
  }
  refuse_pretraining_flags(flags, findings);
  const auto is_absent = [&](const std::string& file) {
    return !is_pattern(file) &&
           findings.does_without(file, "every record is taken to have the full length");
  };
  for (const std::string_view flag : kPartFlags) {
    if (std::ranges::any_of(flags.list(flag), is_absent)) return InstructionData{};
  }
  if (request.vocabulary.assumed) return InstructionData{};
  const auto format = read_chat_template(flags, request.vocabulary, saved, true, findings);
  if (!format || !findings.clean()) return InstructionData{};
  const ConversationEncoder encoder(*format, *request.vocabulary.tokenizer);
  return InstructionData{*format, read_record_parts(request, encoder, wanted)};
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
  if (flags.has("--sft")) return false;
  if (flags.has("--dataset")) return flags.text("--dataset") == "LLama-SFT";
  return flags.is_faulty("--dataset") ||
         (flags.command() != Command::retro &&
          std::ranges::any_of(kPartFlags, [&](std::string_view flag) {
            return std::ranges::any_of(flags.list(flag), names_records);
          }));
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
  auto records = read_instructions(request, wanted);
  if (!records) return nullptr;
  records->kind = wanted_records(flags).value_or(RecordKind::examples);
  for (const auto& part : records->parts) {
    if (part) records->kind = part->kind();
  }
  // Balancing and dropping depend on which records share a microbatch, so no layout may change
  // that.
  if (request.has_experts) data.text.order.dp_size = 1;
  if (schedule != nullptr)
    plan_epochs(*records, *schedule, data.text.order, flags, request.source, request.findings);
  return record_source(std::move(*records));
}

}  // namespace bevatron
