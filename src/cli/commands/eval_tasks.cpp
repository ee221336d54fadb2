#include <nlohmann/json.hpp>

#include <cmath>

#include "base/json.h"
#include "base/numbers.h"
#include "base/standard_output.h"
#include "base/stopwatch.h"
#include "checkpoint/same_inputs.h"
#include "cli/commands/commands.h"
#include "cli/ranks.h"
#include "config/task_settings.h"
#include "formats/loading.h"
#include "train/memory_check.h"

namespace bevatron {
namespace {

std::string task_line(const tasks::Task& task, const tasks::TaskResult& result) {
  std::string line = fmt::format("{} ({})", task.name, name_of(task.layout));
  for (size_t at = 0; const auto& [name, value] : result.metrics) {
    line += fmt::format(" | {}: {:.4f}", name, value);
    if (at < result.standard_errors.size() && task.records.size() > 1)
      line += fmt::format(" ± {:.4f}", result.standard_errors[at++].value);
  }
  return fmt::format("{} | records: {}\n", line, format_count(std::ssize(task.records)));
}

std::string task_json(const tasks::Task& task, const tasks::TaskResult& result, bool per_record) {
  OrderedJson json{
      {"task", task.name}, {"layout", name_of(task.layout)}, {"records", task.records.size()}};
  for (const auto& [name, value] : result.metrics) json[name] = value;
  for (const auto& [name, value] : result.standard_errors) json[name + "_stderr"] = value;
  if (per_record) json["log_likelihoods"] = result.log_likelihoods;
  return json_text(json) + '\n';
}

std::vector<tasks::TaskResult> measure_tasks(const TaskEvalConfig& config, Job& job,
                                             Backend& backend, const Log& log) {
  Mesh& mesh = job.mesh();
  if (mesh.world->size() > 1) {
    expect_same_model_and_data(*mesh.world, config.model, config.tokenizer, std::nullopt,
                               config.candidates, {});
  }
  Model model(config.model, config.execution, backend, mesh);
  check_inference_memory(model, backend, job.ranks_sharing_device());
  const tasks::TaskSite site{model, config.model, backend, mesh, job.ranks_sharing_device(), log};
  check_cache_room(config.suite, site);
  load_for_inference(model, config.candidates, backend, *mesh.world, log);
  const Stopwatch stopwatch;
  std::vector<tasks::TaskResult> results = score_tasks(config.suite, site).value();
  log.info("scored the tasks in {:.3f} s", stopwatch.seconds());
  for (const tasks::TaskResult& result : results) {
    if (std::isfinite(result.metrics[0].value)) continue;
    fail("the model's output is not finite: its weights have diverged, or they overflow --fp16");
  }
  return results;
}

}  // namespace

int run_eval_tasks(const Flags& flags) {
  TaskEvalConfig config;
  RankCommand command{.notes = Log::diagnostics()};
  command.configure = [&](int world_size, const Log& log) {
    config = task_eval_config(flags, world_size, log);
    return RankNeeds{config.mesh, config.execution.dtype};
  };
  command.body = [&](Job& job, Backend& backend) {
    const bool speaks = job.placement().rank == 0;
    const auto results = measure_tasks(config, job, backend, speaks ? command.notes : Log());
    for (size_t at = 0; speaks && at < results.size(); ++at) {
      const tasks::Task& task = config.suite.tasks[at];
      print_result(flags.has("--json") ? task_json(task, results[at], flags.has("--per-record"))
                                       : task_line(task, results[at]));
    }
  };
  return run_on_ranks(flags, command);
}

}  // namespace bevatron
