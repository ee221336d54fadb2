#include "train/task_watch.h"

#include "params/weight_gatherer.h"
#include "tasks/scoring.h"

namespace bevatron {
namespace {

/// A sharded optimizer leaves the gathering of its update to the next pass, which a Batcher's
/// passes do not do.
void gather_updated_weights(Model& model, Mesh& mesh) {
  const std::vector<ModelPart> parts = model.whole().parts(false);
  WeightGatherer gatherer(model.params(), mesh, parts);
  for (size_t part = 0; part < parts.size(); ++part) gatherer.begin_part();
}

}  // namespace

void TaskWatch::check() const {
  if (!config_.tasks) return;
  tasks::check_cache_room(*config_.tasks,
                          {model_, config_.model, site_.backend, site_.mesh, site_.sharing_ranks});
}

bool TaskWatch::is_due(const Progress& done) const {
  return config_.tasks && config_.task_interval > 0 && done.iteration % config_.task_interval == 0;
}

void TaskWatch::measure(const Progress& done, Reporter* reporter) {
  if (!config_.tasks || std::exchange(measured_, done.iteration) == done.iteration) return;
  gather_updated_weights(model_, site_.mesh);
  const auto results = tasks::score_tasks(
      *config_.tasks, {model_, config_.model, site_.backend, site_.mesh, site_.sharing_ranks,
                       site_.mesh.world->rank() == 0 ? site_.log : Log(),
                       [&] { return site_.stop == nullptr || !site_.stop->requested(); }});
  if (!results || reporter == nullptr) return;
  for (size_t at = 0; at < results->size(); ++at)
    reporter->task(done, config_.tasks->tasks[at].name, (*results)[at].metrics);
}

}  // namespace bevatron
