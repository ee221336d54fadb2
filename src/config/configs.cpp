#include "config/configs.h"

#include <algorithm>

#include "base/standard_output.h"
#include "config/adapter_settings.h"
#include "config/data_kinds.h"
#include "config/engine_settings.h"
#include "config/execution_settings.h"
#include "config/expert_settings.h"
#include "config/image_settings.h"
#include "config/imported_experts.h"
#include "config/instruction_settings.h"
#include "config/model_settings.h"
#include "config/objective_settings.h"
#include "config/optimizer_settings.h"
#include "config/output_files.h"
#include "config/question_settings.h"
#include "config/retro_settings.h"
#include "config/same_run.h"
#include "config/saved_data.h"
#include "config/schedule_settings.h"
#include "config/sharding_settings.h"
#include "config/task_settings.h"
#include "config/template_settings.h"
#include "config/training_source.h"
#include "config/traps.h"
#include "config/validation_settings.h"
#include "config/vision_settings.h"
#include "data/io/file_digest.h"
#include "data/sources/data_survey.h"

namespace bevatron {
namespace {

/// Enough for efficient matrix products; the result of an evaluation does not depend on it.
constexpr int64_t kEvalMicrobatchTokens = 2048;

int64_t read_sample_length(const Flags& flags, const CheckpointInfo* saved, Findings& findings) {
  if (const auto length = flags.integer("--decoder-seq-length")) {
    if (flags.has("--seq-length")) findings.note("--decoder-seq-length replaces --seq-length");
    return *length;
  }
  return reads_instructions(flags) ? read_record_length(flags, saved, findings)
                                   : read_seq_length(flags, saved, findings);
}

/// Takes over the place and the order of the run that `train` would resume with these flags.
void read_resumed_position(BatchesConfig& config, const Source& source, Findings& findings) {
  const CheckpointInfo* saved = source.info();
  if (source.resumed() == nullptr) {
    findings.note("--resumed: these flags resume no run, so it starts at iteration 1");
    return;
  }
  const std::optional<LoaderOrder>& order = saved->training->order;
  LoaderOrder& given = config.data.order;
  if (order && order->cyclic == given.cyclic && order->sharded == given.sharded) given = *order;
  if (config.part != Part::train) return;
  config.start = saved->training->progress;
  findings.note("the run resumes after iteration {} of {}", config.start.iteration,
                saved->folder.string());
}

/// A checkpoint of an earlier job goes only if that job, too, saved it to be replaced, and if the
/// next one holds as much.
void read_retention(TrainConfig& config, const Flags& flags, const Source& source,
                    Findings& findings) {
  constexpr std::string_view kFlag = "--save-retain-interval";
  const auto interval = flags.integer(kFlag);
  if (!interval) return;
  if (config.save_interval > 0 && *interval % config.save_interval != 0) {
    findings.problem("{} {} is not a multiple of --save-interval {}; make it one", kFlag, *interval,
                     config.save_interval);
  }
  config.save->retain_interval = *interval;
  const TrainingState* state = source.resumed();
  if (state == nullptr || !same_folder(source.info()->folder.parent_path(), config.save->folder))
    return;
  const int64_t iteration = state->progress.iteration;
  const auto earlier = Flags(Command::train, state->flags).integer(kFlag);
  if (earlier && iteration % *earlier != 0 && (config.save_optimizer || !state->optimizer))
    config.save->passing = iteration;
}

void read_saving(TrainConfig& config, const Flags& flags, const Source& source,
                 Findings& findings) {
  config.exit_interval = flags.integer("--exit-interval").value_or(0);
  config.exit_after_seconds = 60 * flags.real("--exit-duration-in-mins").value_or(0);
  if (!flags.has("--save")) {
    findings.idle_without("--save", {"--save-interval", "--keep-last-checkpoints",
                                     "--save-retain-interval", "--async-save", "--no-save-optim"});
    return;
  }
  if (!flags.has("--save-interval") && !reads_instructions(flags)) {
    findings.missing("--save-interval", "--save needs it");
  }
  config.save = SaveConfig{.folder = flags.text("--save"),
                           .async = flags.has("--async-save"),
                           .keep_last = flags.integer("--keep-last-checkpoints").value_or(0),
                           .expects_vacant = source.save_is_vacant,
                           .replaces_from = source.replaces_from};
  config.save_interval = flags.integer("--save-interval").value_or(0);
  config.save_optimizer = !flags.has("--no-save-optim");
  read_retention(config, flags, source, findings);
}

/// Records differ in length, so a mean of microbatch means would depend on the micro batch size. A
/// run that has begun keeps its way.
bool averages_over_tokens(const Flags& flags, const ModelSpec& model, const Source& source,
                          Findings& findings) {
  findings.at_most_one_of({"--calculate-per-token-loss", "--no-calculate-per-token-loss"});
  if (flags.has("--no-calculate-per-token-loss")) return false;
  if (flags.has("--calculate-per-token-loss")) return true;
  if (!reads_instructions(flags) && !flags.has("--sft") && !flags.has("--data-folder") &&
      !model.vision)
    return false;
  return source.resumed() == nullptr || source.resumed()->per_token_loss.value_or(true);
}

void check_log_files(const Flags& flags, int world_size, Findings& findings) {
  check_appended_file(
      {"--metrics-file", flags.text("--metrics-file"), "a file of metrics", R"({"iteration": )"},
      findings);
  if (!flags.has("--trace-file")) return;
  for (int rank = 0; rank < world_size; ++rank) {
    if (rank > 0 && !std::filesystem::exists(trace_file_of(flags, rank))) continue;
    check_replaced_file({"--trace-file", trace_file_of(flags, rank), "a trace",
                         R"({"traceEvents": [{"name": "process_name")"},
                        flags, findings);
  }
}

ReportConfig read_report(const Flags& flags) {
  const std::string style = flags.text("--log-style");
  const bool wants_fields = flags.has("--log-throughput") || flags.has("--log-params-norm") ||
                            flags.has("--log-num-zeros-in-grad");
  return {.log_interval = *flags.integer("--log-interval"),
          .compact = style == "compact" ||
                     (style == "auto" && !wants_fields && standard_output_is_terminal()),
          .names_interval = flags.has("--log-interval"),
          .validates_first = flags.has("--eval-before-training"),
          .throughput = flags.has("--log-throughput"),
          .params_norm = flags.has("--log-params-norm"),
          .num_zeros = flags.has("--log-num-zeros-in-grad"),
          .consumed_tokens = flags.has("--deepspeed") || flags.has("--train-tokens") ||
                             flags.has("--lr-decay-tokens"),
          .metrics_file = flags.text("--metrics-file"),
          .tensorboard_folder = flags.text("--tensorboard-dir"),
          .tensorboard_interval = *flags.integer("--tensorboard-log-interval"),
          .tensorboard_timers = flags.has("--log-timers-to-tensorboard"),
          .tensorboard_perplexity = flags.has("--log-validation-ppl-to-tensorboard")};
}

/// The same words are another run if the DeepSpeed file has been edited, or if the global batch
/// follows the number of ranks.
void read_implied_settings(TrainConfig& config, const Flags& flags, const Source& source,
                           Findings& findings) {
  if (flags.command() != Command::train || !config.save || !findings.clean()) return;
  const int64_t batch = config.schedule.asked_batch.value_or(config.schedule.global_batch);
  config.implied = {{"the global batch size", std::to_string(batch)}};
  if (const std::string file = flags.text("--deepspeed_config");
      !file.empty() && flags.has("--deepspeed")) {
    config.implied.push_back(digest_fact("--deepspeed_config", file_digest(file), file));
  }
  if (!source.unasked || !source.resumed()->implied) return;
  const std::string differences =
      fact_differences(*source.resumed()->implied, "saved", config.implied, "given");
  if (differences.empty()) return;
  findings.problem(
      "--save {0} holds a run of this command with other settings:{1}\nRestore them, name another "
      "folder, or resume with the new ones by --load {0} and no --finetune",
      flags.text("--save"), differences);
}

}  // namespace

TrainConfig train_config(const Flags& flags, int world_size, const Log& log) {
  Findings findings(flags);
  if (flags.command() != Command::plan) check_machine(flags, findings);
  const DeepSpeedFile deepspeed = read_deepspeed_file(flags, findings);
  const Source source = read_training_source(flags, findings, log);
  const Vocabulary vocabulary = read_vocabulary(flags, source.info(), findings);
  check_same_tokens(flags, source, vocabulary, findings);
  const int64_t seq_length = read_sample_length(flags, source.info(), findings);

  TrainConfig config;
  config.model = read_model(flags, source.info(), vocabulary.size, seq_length, findings);
  read_adapter(config.model, source, findings);
  config.vocab_may_be_padded = source.checkpoint && source.info()->vocab_may_be_padded &&
                               source.info()->model.vocab_size == config.model.vocab_size;
  config.mesh = read_mesh(flags, world_size, findings);
  config.mesh.experts = read_expert_grid(flags, config.model, config.mesh, findings);
  config.execution = read_execution(flags, deepspeed, config.model, config.mesh, findings);
  config.tokenizer = vocabulary.spec;
  config.declared_ids = vocabulary.declared_ids;
  if (const CheckpointInfo* saved = source.info()) {
    config.family = saved->family;
    if (!config.model.adapter) config.heritage = saved->heritage;  // Otherwise the base keeps it.
    if (flags.command() == Command::train && !flags.has("--skip-train"))
      ask_about_imported_experts(flags, *saved, findings);
  }
  config.schedule = read_run_schedule(flags, deepspeed, seq_length, config.mesh.dp, findings);
  config.skip_training = flags.has("--skip-train");
  const bool validates = config.schedule.eval_iters > 0;
  const RunData data =
      read_run_data({flags,
                     vocabulary,
                     source,
                     findings,
                     config.model.vision,
                     config.model.retro,
                     seq_length,
                     &config.schedule,
                     config.mesh.dp,
                     config.skip_training ? std::nullopt : std::optional(Part::train),
                     {!config.skip_training, validates, validates},
                     world_size,
                     log,
                     config.model.has_experts()});
  config.data_source = data.source;
  config.data = data.text.settings();
  config.image_format = data.image_format;
  read_validation(config, data.text, flags, findings);
  const ObjectiveSettings objective =
      read_objective({source, vocabulary, data.source->traits().record_kind, seq_length,
                      config.model, config.mesh, config.execution},
                     findings);
  config.reference = objective.reference;
  config.optimizer = read_optimizer(flags, deepspeed, config.mesh, findings);
  read_sharding(config, flags, deepspeed, findings);
  config.learning_rate = read_learning_rate(flags, deepspeed, config.schedule, findings);
  read_cyclic_length(config.schedule, flags, config.model.retro.has_value(), findings);
  config.loss_scale = read_loss_scale(flags, deepspeed, config.execution.dtype, findings);
  config.per_token_loss = averages_over_tokens(flags, config.model, source, findings);
  config.seed = config.data.seed;
  config.load = read_load_config(flags, source, findings);
  read_saving(config, flags, source, findings);
  check_adapter_training(config, source, findings);
  read_implied_settings(config, flags, source, findings);
  config.implied.insert(config.implied.end(), objective.facts.begin(), objective.facts.end());
  config.report = read_report(flags);
  if (flags.command() == Command::train) check_log_files(flags, world_size, findings);
  config.flags = flags.words();
  read_training_tasks(config, vocabulary, findings);
  check_traps(flags, process_environment(), findings);

  if (config.execution.pipeline.needs_full_rounds()) {
    check_interleaving(config.schedule, config.mesh, findings);
  }
  check_batches_ahead(config.schedule, source.resumed(), config.mesh.dp,
                      config.execution.pipeline.needs_full_rounds() ? config.mesh.pp : 1, findings);
  findings.finish(log);
  return config;
}

Path trace_file_of(const Flags& flags, int rank) {
  const std::string file = flags.text("--trace-file");
  return rank == 0 ? file : fmt::format("{}.{}", file, rank);
}

BatchesConfig batches_config(const Flags& flags, const Log& log) {
  Findings findings(flags);
  const DeepSpeedFile deepspeed = read_deepspeed_file(flags, findings);
  const Source source = read_training_source(flags, findings, log);
  const Vocabulary vocabulary = read_vocabulary(flags, source.info(), findings);
  const int64_t seq_length = read_sample_length(flags, source.info(), findings);
  const int dp = read_mesh(flags, imagined_world_size(flags), findings).dp;

  BatchesConfig config{.tokenizer = vocabulary.spec, .part = flags.choice<Part>("--part")};
  config.schedule = read_run_schedule(flags, deepspeed, seq_length, dp, findings);
  const std::optional<RetroConfig> retro = read_retro(flags, source.info(), findings);
  const DataRequest request{flags,
                            vocabulary,
                            source,
                            findings,
                            read_tower(flags, source.info(), findings),
                            retro,
                            seq_length,
                            &config.schedule,
                            dp,
                            config.part,
                            only_for(config.part, true),
                            1,
                            log,
                            wants_experts(flags, source.info())};
  const RunData data = read_run_data(request);
  config.data_source = data.source;
  config.data = data.text.settings();
  config.neighbours = data.neighbours;
  config.has_tiles = reads_images(request, data.text);
  config.layout = config.data.order;
  if (request.has_experts) config.layout.dp_size = dp;
  if (flags.has("--resumed")) read_resumed_position(config, source, findings);
  read_cyclic_length(config.schedule, flags, retro.has_value(), findings);
  if (config.part != Part::train && config.schedule.eval_iters == 0) {
    findings.problem("--eval-iters 0 leaves --part {} without batches", flags.text("--part"));
  }
  findings.finish(log);
  if (flags.has("--resumed") && config.part == Part::train) {
    config.data.history = history_to_resume(flags, source, *config.data_source, config.data,
                                            config.schedule.requested_samples()[0]);
  }
  return config;
}

EvalConfig eval_config(const Flags& flags, int world_size, const Log& log) {
  Findings findings(flags);
  check_machine(flags, findings);
  const Source source = read_required_source(flags, findings, log);
  const Vocabulary vocabulary = read_vocabulary(flags, source.info(), findings);
  const int64_t seq_length = read_sample_length(flags, source.info(), findings);

  EvalConfig config;
  config.model = read_model(flags, source.info(), vocabulary.size, seq_length, findings);
  read_adapter(config.model, source, findings);
  config.mesh = read_mesh(flags, world_size, findings);
  config.mesh.experts = read_expert_grid(flags, config.model, config.mesh, findings);
  config.execution = read_execution(flags, {}, config.model, config.mesh, findings);
  config.tokenizer = vocabulary.spec;
  DataRequest request{
      flags, vocabulary, source, findings, config.model.vision, config.model.retro, seq_length};
  request.log = log;
  if (flags.has("--part")) request.part = flags.choice<Part>("--part");
  request.world_size = world_size;
  const RunData data = read_run_data(request);
  config.data_source = data.source;
  config.data = data.text.settings();
  config.part = data.part.value();
  config.reference = read_objective({source, vocabulary, data.source->traits().record_kind,
                                     seq_length, config.model, config.mesh, config.execution},
                                    findings)
                         .reference;
  if (data.neighbours) config.search.emplace(*data.neighbours, data.text);
  config.micro_batch = flags.integer("--micro-batch-size")
                           .value_or(kEvalMicrobatchTokens /
                                     std::clamp<int64_t>(seq_length, 1, kEvalMicrobatchTokens));
  config.candidates = source.candidates;
  config.json = flags.has("--json");
  check_microbatch_tokens(config.micro_batch, seq_length, findings);
  findings.finish(log);
  return config;
}

EngineConfig read_engine(const Flags& flags, const Source& source, Findings& findings) {
  const Vocabulary vocabulary = read_vocabulary(flags, source.info(), findings);
  EngineConfig config{.model = read_model(flags, source.info(), vocabulary.size, 0, findings),
                      .dtype = read_dtype(flags, {}, findings),
                      .tokenizer = vocabulary.spec,
                      .declared_ids = vocabulary.declared_ids,
                      .candidates = source.candidates,
                      .limits = read_batch_limits(flags)};
  read_adapter(config.model, source, findings);
  if (const auto& vision = config.model.vision) {
    config.image_format = read_image_format(flags, *vision, vocabulary, source.info(), findings);
    if (flags.has("--task")) findings.problem("--task is for models of text; remove it");
  } else {
    config.chat_template =
        flags.has("--task") ? read_question_template(flags, vocabulary, source.info(), findings)
                            : read_chat_template(flags, vocabulary, source.info(), false, findings);
  }
  for (const std::string_view flag : {"--system-prompt", "--prompt-input"}) {
    if (flags.has(flag) && !config.converses() && findings.clean()) {
      findings.problem(
          "{} needs a chat format, and the model has none; name one with --sft-template", flag);
    }
  }
  return config;
}

EngineConfig engine_config(const Path& folder, const Flags& flags, const Log& log) {
  Findings findings(flags);
  check_machine(flags, findings);
  EngineConfig config =
      read_engine(flags, read_required_source(folder, flags, findings, log), findings);
  findings.finish(log);
  return config;
}

Conversation conversation_of(const Flags& flags, std::string prompt) {
  Conversation conversation;
  if (flags.has("--system-prompt")) {
    conversation.push_back({Role::system, flags.text("--system-prompt")});
  }
  conversation.push_back({Role::user, std::move(prompt), flags.text("--prompt-input")});
  return conversation;
}

GenerateConfig generate_config(const Flags& flags, const Log& log) {
  Findings findings(flags);
  check_machine(flags, findings);
  if (!flags.has("--prompt") && !flags.has("--prompts-file"))
    findings.missing("--prompt", "give the text to continue, or many with --prompts-file");
  for (const std::string_view of_one : {"--prompt", "--logits-file", "--task"})
    findings.at_most_one_of({of_one, "--prompts-file"});
  const std::vector<std::string> images = flags.list("--image");
  GenerateConfig config{
      .engine = read_engine(flags, read_required_source(flags, findings, log), findings),
      .request = {.conversation = conversation_of(flags, flags.text("--prompt")),
                  .images = {images.begin(), images.end()},
                  .max_tokens = *flags.integer("--tokens"),
                  .sampling = {*flags.real("--temperature"), *flags.integer("--top-k"),
                               *flags.real("--top-p")},
                  .seed = static_cast<uint64_t>(*flags.integer("--seed"))},
      .json = flags.has("--json")};
  if (flags.has("--prompt")) config.engine.limits.max_sequences = 1;
  if (!images.empty() && !config.engine.model.vision) {
    findings.problem("--image needs an image model, but {} has no vision tower",
                     flags.text("--load"));
  }
  // The logits are written in place, so they may also go to a pipe.
  if (const Path logits = flags.text("--logits-file"); !std::filesystem::is_other(logits)) {
    check_replaced_file({"--logits-file", logits, "a file of logits", R"("logits": {"dtype")"},
                        flags, findings);
  }
  findings.finish(log);
  return config;
}

}  // namespace bevatron
