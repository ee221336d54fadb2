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
#include "data/data_survey.h"
#include "data/multimodal/image_data.h"
#include "formats/loading.h"
#include "train/data_log.h"
#include "train/evaluation.h"
#include "train/memory_check.h"

namespace bevatron {
namespace {

WholePart open_measured_part(const EvalConfig& config, const Mesh& mesh, const Log& log) {
  if (config.instructions) return open_whole_part(*config.instructions, config.part);
  if (!config.data.images) return open_whole_part(config.data, config.part);
  PretrainingDataConfig data = config.data;
  data.with_pixels = mesh.pp->rank() == 0;
  return open_whole_image_part(data, config.part, data_log(log, mesh));
}

void compare_inputs(const EvalConfig& config, Communicator& world) {
  PerPart<int64_t> measured{};
  measured[static_cast<size_t>(config.part)] = 1;
  std::vector<DataFact> facts = describe_data(config.data, config.instructions, measured);
  for (DataFact& fact :
       model_facts(config.model, config.tokenizer, std::nullopt, config.candidates)) {
    facts.push_back(std::move(fact));
  }
  expect_same_inputs(world, facts);
}

LossSum measure(const EvalConfig& config, Job& job, Backend& backend, const Log& notes) {
  Mesh& mesh = job.mesh();
  WholePart part = open_measured_part(config, mesh, notes);
  if (mesh.world->size() > 1) compare_inputs(config, *mesh.world);
  if (config.neighbours) {
    attach_live_neighbours(part, *config.neighbours, config.data, make_tokenizer(config.tokenizer),
                           backend);
  }
  MappedInputs inputs;
  const Log log = mesh.world->rank() == 0 ? notes : Log();
  Model model(config.model, config.execution, backend, mesh);
  check_inference_memory(model, backend, job.ranks_sharing_device());
  load_for_inference(model, config.candidates, backend, *mesh.world, log);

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
  const LossSum sum = *evaluate(model, backend, mesh, *part.source,
                                batch_request(model, mesh, 0, batch_size, config.micro_batch),
                                batches, show_progress);
  expect_unchanged(*mesh.world, inputs);
  return sum;
}

std::string describe(const LossSum& sum, bool json) {
  if (!std::isfinite(sum.loss)) {
    fail("the loss is not finite: the model's weights have diverged, or they overflow --fp16");
  }
  const double perplexity = std::exp(std::min(sum.mean(), 700.0));
  const int64_t tokens = std::llround(sum.weight);
  if (json) {
    return json_text({{"loss", sum.mean()}, {"perplexity", perplexity}, {"tokens", tokens}}) + '\n';
  }
  return fmt::format("loss: {:.6f} | perplexity: {:.4f} | tokens: {}\n", sum.mean(), perplexity,
                     format_count(tokens));
}

}  // namespace

int run_eval(const Flags& flags) {
  EvalConfig config;
  RankCommand command{.notes = Log::diagnostics()};
  command.configure = [&](int world_size, const Log& log) {
    config = eval_config(flags, world_size, log);
    PerPart<int64_t> measured{};
    measured[static_cast<size_t>(config.part)] = 1;
    if (!config.instructions) check_data_files(config.data, measured);
    return RankNeeds{config.mesh, config.execution.dtype};
  };
  command.body = [&](Job& job, Backend& backend) {
    const std::string result = describe(measure(config, job, backend, command.notes), config.json);
    if (job.placement().rank == 0) print_result(result);
  };
  return run_on_ranks(flags, command);
}

}  // namespace bevatron
