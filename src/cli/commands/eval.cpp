#include <nlohmann/json.hpp>

#include <chrono>
#include <cmath>

#include "base/json.h"
#include "base/numbers.h"
#include "base/standard_output.h"
#include "checkpoint/same_inputs.h"
#include "cli/commands/commands.h"
#include "cli/ranks.h"
#include "config/configs.h"
#include "config/task_settings.h"
#include "data/sources/data_survey.h"
#include "formats/loading.h"
#include "train/evaluation.h"
#include "train/memory_check.h"
#include "train/run_data.h"

namespace bevatron {
namespace {

Measurement measure(const EvalConfig& config, Job& job, Backend& backend, const Log& notes) {
  Mesh& mesh = job.mesh();
  const DataSource& data = *config.data_source;
  WholePart part = data.open_whole(settings_for_rank(config.data, mesh), config.part,
                                   data_log(data, notes, mesh));
  if (mesh.world->size() > 1) {
    expect_same_model_and_data(
        *mesh.world, config.model, config.tokenizer, std::nullopt, config.candidates,
        DataSurvey::facts_of(data, config.data, only_for<int64_t>(config.part, 1)));
  }
  if (config.search) {
    const auto& [neighbours, text] = *config.search;
    attach_live_neighbours(part, neighbours, {config.data, text}, make_tokenizer(config.tokenizer),
                           backend);
  }
  MappedInputs inputs;
  const Log log = mesh.world->rank() == 0 ? notes : Log();
  Model model(config.model, config.execution, backend, mesh);
  check_inference_memory(model, backend, job.ranks_sharing_device());
  load_for_inference(model, config.candidates, backend, *mesh.world, log);
  if (const auto& teacher = config.execution.teacher)
    read_frozen_model(*model.teacher(), *teacher, backend, *mesh.world, log);
  ReferenceScores references;
  if (model.objective().traits().judges_answers) {
    const SampleRange all{part.source.get(), 0, part.count};
    references = {config.reference,
                  config.candidates,
                  {&all, 1},
                  {model,
                   config.execution,
                   {},
                   config.micro_batch,
                   backend,
                   mesh,
                   job.ranks_sharing_device(),
                   log}};
  }

  // Enough microbatches at a time to keep a pipeline busy.
  const int64_t microbatches = mesh.pp->size() > 1 ? 4 * mesh.pp->size() : 1;
  const int64_t batch_size = config.micro_batch * microbatches * mesh.batch->size();
  const int64_t batches = ceil_div(part.count, batch_size);
  auto reported = std::chrono::steady_clock::now();
  const auto show_progress = [&](int64_t done) {
    if (const auto now = std::chrono::steady_clock::now();
        now - reported > std::chrono::seconds(10)) {
      log.info("evaluated {} of {} batches", format_count(done), format_count(batches));
      reported = now;
    }
    return true;
  };
  const Measurement result = *evaluate(
      model, backend, mesh, ReferencedSamples(*part.source, references),
      batch_request(model, mesh, 0, batch_size, config.micro_batch), batches, show_progress);
  expect_unchanged(*mesh.world, inputs);
  return result;
}

std::string describe(const Measurement& result, const EvalConfig& config) {
  const Score& score = result.score;
  if (!std::isfinite(score.loss)) {
    fail("the loss is not finite: the model's weights have diverged, or they overflow --fp16");
  }
  OrderedJson json{{"loss", score.loss}};
  std::string line = fmt::format("loss: {:.6f}", score.loss);
  if (score.details.empty()) {  // Only the next-token loss has none.
    const double perplexity = std::exp(std::min(score.loss, 700.0));
    json["perplexity"] = perplexity;
    line += fmt::format(" | perplexity: {:.4f}", perplexity);
  }
  for (const auto& [name, value] : score.details) {
    json[name] = value;
    line += fmt::format(" | {}: {:.6f}", name, value);
  }
  const char* unit = config.execution.objective->traits().judges_answers ? "records" : "tokens";
  const int64_t count = std::llround(result.weight);
  json[unit] = count;
  return config.json ? json_text(json) + '\n'
                     : fmt::format("{} | {}: {}\n", line, unit, format_count(count));
}

}  // namespace

int run_eval(const Flags& flags) {
  if (evaluates_tasks(flags)) return run_eval_tasks(flags);
  EvalConfig config;
  RankCommand command{.notes = Log::diagnostics()};
  command.configure = [&](int world_size, const Log& log) {
    config = eval_config(flags, world_size, log);
    config.data_source->check_present(only_for<int64_t>(config.part, 1));
    return RankNeeds{config.mesh, config.execution.dtype};
  };
  command.body = [&](Job& job, Backend& backend) {
    const std::string result = describe(measure(config, job, backend, command.notes), config);
    if (job.placement().rank == 0) print_result(result);
  };
  return run_on_ranks(flags, command);
}

}  // namespace bevatron
