#include <algorithm>

#include "cli/commands/commands.h"
#include "config/data_settings.h"
#include "config/device.h"
#include "config/execution_settings.h"
#include "config/flags/words.h"
#include "config/model_settings.h"
#include "config/retrieval_settings.h"
#include "config/retro_project.h"
#include "config/saved_data.h"
#include "config/schedule_settings.h"
#include "config/training_source.h"
#include "retrieval/build.h"
#include "retrieval/query.h"

namespace bevatron {
namespace {

using retrieval::BuildStage;

struct Tasks {
  std::optional<BuildStage> build;
  bool query = false;
};

Tasks read_megatron_tasks(const std::string& list, Findings& findings) {
  Tasks tasks;
  const auto build_up_to = [&](BuildStage stage) {
    tasks.build = std::max(tasks.build.value_or(stage), stage);
  };
  for (const std::string_view task : split_words(list, ", ")) {
    if (task == "db-build") {
      build_up_to(BuildStage::chunks);
    } else if (task == "index-train") {
      build_up_to(BuildStage::trained_index);
    } else if (task == "index-add" || task == "index-build" || task == "build") {
      build_up_to(BuildStage::full_index);
      tasks.query |= task == "build";
    } else if (task == "query-neighbors" || task == "query-pretraining-neighbors") {
      tasks.query = true;
    } else {
      findings.problem(
          "--retro-tasks: '{}' is none of build, db-build, index-build, index-train, index-add and "
          "query-neighbors",
          task);
    }
  }
  return tasks;
}

Tasks read_tasks(const Flags& flags, Findings& findings) {
  const std::string step = join_words(flags.operands());
  if (step == "build" || step == "query") {
    findings.idle_without("leaving out `" + step + "`", {"--retro-tasks"});
    return step == "query" ? Tasks{.query = true} : Tasks{.build = BuildStage::full_index};
  }
  if (step.empty() && !flags.text("--retro-tasks").empty()) {
    return read_megatron_tasks(flags.text("--retro-tasks"), findings);
  }
  findings.problem("{}write `bevatron retro build FLAGS` or `bevatron retro query FLAGS`",
                   step.empty() ? "" : fmt::format("'{}' is no step; ", step));
  return {};
}

retrieval::EmbedderConfig read_embedder(const Flags& flags, const Path& model, Findings& findings) {
  const Path folder = model == retrieval::kLexical ? "" : model;
  if (folder.empty()) {
    findings.idle_without("a model for --retro-embedder",
                          {"--retro-bert-max-chunk-length", "--retro-bert-pooling"});
  } else {
    findings.idle_without("--retro-embedder lexical", {"--retro-lexical-size"});
  }
  for (const std::string_view flag : {"--retro-bert-vocab-file", "--bert-embedder-type"}) {
    if (!flags.has(flag) || flags.has("--retro-embedder")) continue;
    findings.problem(
        "{} asks for BERT embeddings; name the Hugging Face folder of the model with "
        "--retro-embedder, or give --retro-embedder lexical",
        flag);
    break;
  }
  return {.folder = folder,
          .pooling = flags.choice<retrieval::Pooling>("--retro-bert-pooling"),
          .max_length = *flags.integer("--retro-bert-max-chunk-length"),
          .size = *flags.integer("--retro-lexical-size")};
}

retrieval::BuildConfig read_build(const Flags& flags, const PretrainingDataConfig& data,
                                  BuildStage last_stage, Findings& findings) {
  require_part(data, Part::train, findings);
  const SearchConfig search = search_config(flags);
  return {.project = search.project,
          .data = data,
          .chunk_length =
              flags.integer("--retro-gpt-chunk-length").value_or(RetroConfig{}.chunk_length),
          .embedder = read_embedder(flags, search.model_folder, findings),
          .chunks_per_block = *flags.integer("--retro-block-size"),
          .sequences_per_block = *flags.integer("--retro-doc-block-size"),
          .index = search.index,
          .training_chunks = *flags.integer("--retro-index-ntrain"),
          .training_share = *flags.real("--retro-index-train-load-fraction"),
          .indexed_share = *flags.real("--retro-index-add-load-fraction"),
          .threads = search.threads,
          .last_stage = last_stage,
          .overwrite = flags.has("--overwrite")};
}

retrieval::QueryConfig read_query(const Flags& flags, PretrainingDataConfig data,
                                  const CheckpointInfo* saved, Findings& findings) {
  data.seq_length = read_seq_length(flags, saved, findings);
  const DeepSpeedFile deepspeed = read_deepspeed_file(flags, findings);
  // Only the global batch decides which samples a run reads.
  std::vector<std::string> words = flags.words();
  if (flags.has("--global-batch-size") && !flags.has("--micro-batch-size")) {
    words.insert(words.end(), {"--micro-batch-size", "1"});
  }
  const auto ranks = flags.integer("--world-size");
  const int dp = ranks && !flags.has("--global-batch-size")
                     ? read_mesh(flags, static_cast<int>(*ranks), findings).dp
                     : 1;
  const RunSchedule schedule =
      read_run_schedule({flags.command(), words}, deepspeed, data.seq_length, dp, findings);
  return {.search = search_config(flags),
          .data = std::move(data),
          .requested = schedule.requested_samples(),
          .width = *flags.integer("--retro-query-num-neighbors-save"),
          .chunks_per_block = *flags.integer("--retro-block-size"),
          .recall_queries = *flags.integer("--retro-recall-queries"),
          .chunk_length = flags.integer("--retro-gpt-chunk-length"),
          .overwrite = flags.has("--overwrite")};
}

}  // namespace

int run_retro(const Flags& flags) {
  const Log log = Log::console();
  Findings findings(flags);
  check_machine(flags, findings);
  const Tasks tasks = read_tasks(flags, findings);
  if (!flags.has("--retro-project-dir")) {
    findings.missing("--retro-project-dir", "name the folder for the database");
  }
  if (flags.has("--mock-data")) {
    findings.problem("--mock-data has no documents to retrieve; training makes up its neighbours");
  }
  const Source source = read_training_source(flags, findings, log);
  const Vocabulary vocabulary = read_vocabulary(flags, source.info(), findings);
  const PretrainingDataConfig data = read_data(flags, vocabulary, 0, findings);
  std::optional<retrieval::BuildConfig> build;
  std::optional<retrieval::QueryConfig> query;
  if (tasks.build) build = read_build(flags, data, *tasks.build, findings);
  if (tasks.query) query = read_query(flags, data, source.info(), findings);
  findings.finish(log);
  // Any other checkpoint only supplies a tokenizer and a length.
  if (query && source.checkpoint && source.info()->model.retro) {
    query->data.history = history_to_resume(flags, source, PreprocessedText(query->data.files()),
                                            query->data, query->requested[0]);
  }

  const std::unique_ptr<Backend> backend = make_backend(runtime_config(flags), DType::f32, log);
  if (build) {
    retrieval::build_database(*build, *vocabulary.tokenizer, *backend, log);
    remember_project_flags(flags);
  }
  if (query) {
    retrieval::query_neighbours(*query, *vocabulary.tokenizer, *backend, log);
    remember_project_flags(flags);
  }
  return 0;
}

}  // namespace bevatron
