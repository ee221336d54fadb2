#include "config/task_settings.h"

#include "config/adapter_settings.h"
#include "config/engine_settings.h"
#include "config/execution_settings.h"
#include "config/expert_settings.h"
#include "config/loading.h"
#include "config/model_settings.h"
#include "config/vocabulary.h"

namespace bevatron {
namespace {

void check_tasks_can_run(std::string_view flag, const ModelSpec& model, const MeshShape& mesh,
                         bool shards_weights, Findings& findings) {
  if (const auto obstacle = Batcher::obstacle(mesh, shards_weights)) {
    findings.problem(
        "{} does not go with {}; run `bevatron eval --task` on the checkpoint, with "
        "only tensor and data parallelism",
        flag, *obstacle);
  }
  if (reads_neighbours(model))
    findings.problem("{} retrieves no neighbours for a Retro model; remove it", flag);
}

tasks::TaskSuite read_suite(std::string_view flag, const Vocabulary& vocabulary, int64_t window,
                            Findings& findings) {
  const Flags& flags = findings.flags();
  tasks::TaskSuite suite{.window = window, .limits = read_batch_limits(flags)};
  if (!findings.clean() || flags.command() == Command::plan) return suite;
  tasks::TaskReading reading{*vocabulary.tokenizer, window, flags.integer("--task-limit")};
  if (flags.has("--part")) reading.part = flags.choice<Part>("--part");
  if (vocabulary.declared_ids.bos < vocabulary.size) reading.start_id = vocabulary.declared_ids.bos;
  const Log notes([&](std::string_view line) { findings.note("{}", line); },
                  [&](std::string_view line) { findings.warn("{}", line); });
  try {
    suite.tasks = tasks::read_tasks(flags.list(flag), reading, notes);
  } catch (const UsageError& error) {
    findings.problem("{}: {}", flag, error.what());
  } catch (const Error& error) {
    findings.failure(error.what());
  }
  return suite;
}

}  // namespace

bool evaluates_tasks(const Flags& flags) {
  return (flags.has("--task") || flags.is_faulty("--task")) && !flags.has("--data-folder");
}

TaskEvalConfig task_eval_config(const Flags& flags, int world_size, const Log& log) {
  Findings findings(flags);
  check_machine(flags, findings);
  for (const std::string_view other :
       {"--data-path", "--data-args-path", "--train-data-path", "--valid-data-path",
        "--test-data-path", "--mock-data", "--sft-template", "--chat-template-kwargs", "--columns",
        "--objective"}) {
    if (flags.has(other))
      findings.problem("{} is for a loss, and not for --task; measure each by itself", other);
  }
  const Source source = read_required_source(flags, findings, log);
  const Vocabulary vocabulary = read_vocabulary(flags, source.info(), findings);
  const std::optional<int64_t> length = flags.integer("--seq-length");

  TaskEvalConfig config{.tokenizer = vocabulary.spec, .candidates = source.candidates};
  config.model = read_model(flags, source.info(), vocabulary.size, length.value_or(0), findings);
  read_adapter(config.model, source, findings);
  config.mesh = read_mesh(flags, world_size, findings);
  config.mesh.experts = read_expert_grid(flags, config.model, config.mesh, findings);
  config.execution = read_execution(flags, {}, config.model, config.mesh, findings);
  if (config.execution.fp8)
    findings.problem("--task runs the model without the casts of --fp8-format; remove that flag");
  check_tasks_can_run("--task", config.model, config.mesh, false, findings);
  config.suite =
      read_suite("--task", vocabulary, length.value_or(longest_sequence(config.model)), findings);
  findings.finish(log);
  return config;
}

void read_training_tasks(TrainConfig& config, const Vocabulary& vocabulary, Findings& findings) {
  constexpr std::string_view kFlag = "--eval-task";
  const Flags& flags = findings.flags();
  if (!flags.has(kFlag)) {
    findings.idle_without(kFlag, {"--eval-task-interval", "--task-limit"});
    return;
  }
  check_tasks_can_run(kFlag, config.model, config.mesh,
                      config.optimizer.sharding == OptimizerSharding::weights, findings);
  config.tasks = std::make_shared<const tasks::TaskSuite>(
      read_suite(kFlag, vocabulary, longest_sequence(config.model), findings));
  config.task_interval =
      flags.integer("--eval-task-interval").value_or(config.schedule.eval_interval);
}

}  // namespace bevatron
