#include "train/evaluation.h"

#include <algorithm>

#include "comm/collectives.h"
#include "formats/loading.h"
#include "train/set_losses.h"

namespace bevatron {

void read_frozen_model(Model& model, const FrozenModel& source, Backend& backend,
                       Communicator& world, const Log& log) {
  load_first_intact(
      {source.checkpoint}, world, log,
      [&](const Checkpoint& checkpoint) {
        read_pieces(checkpoint, backend, model.params().frozen_pieces());
        read_packed(checkpoint, model.params());
      },
      model.adapter());
}

Executor make_executor(Model& model, Backend& backend, Mesh& mesh) {
  Executor executor(model.chunks(), model.params(), model.fp8(), backend, mesh,
                    model.microbatch_group());
  if (Model* teacher = model.teacher()) executor.add_teacher(teacher->chunks(), teacher->params());
  return executor;
}

bool counts_batch(const Mesh& mesh) {
  return mesh.tp->rank() == 0 && mesh.context->rank() == 0 &&
         mesh.pp->rank() == mesh.pp->size() - 1;
}

BatchRequest batch_request(const Model& model, const Mesh& mesh, int64_t first_sample,
                           int64_t global_batch, int64_t micro_batch) {
  return {.first_sample = first_sample,
          .global_batch = global_batch,
          .micro_batch = micro_batch,
          .dp_rank = mesh.batch->rank(),
          .dp_size = mesh.batch->size(),
          .token_multiple = model.token_multiple()};
}

void evaluate_companions(Executor& executor, std::span<const Microbatch> batch,
                         const Tensor& totals) {
  std::vector<Microbatch> companions;
  companions.reserve(batch.size());
  // A microbatch without one is empty, but its rank must still take part.
  for (const Microbatch& own : batch)
    companions.push_back(own.companion.empty() ? own : own.companion.front());
  executor.evaluate(companions, totals);
}

void share_totals(Backend& backend, const Mesh& mesh, const Tensor& totals) {
  if (!counts_batch(mesh)) backend.run(Fill{totals, 0});
  mesh.world->all_reduce(totals, Reduction::sum, "the companions' rewards").wait();
}

std::optional<Measurement> evaluate(Model& model, Backend& backend, Mesh& mesh,
                                    const BatchSource& source, const BatchRequest& first,
                                    int64_t batches, const std::function<bool(int64_t)>& carry_on) {
  const Objective& objective = model.objective();
  const int64_t count = objective.traits().totals;
  Executor executor = make_executor(model, backend, mesh);
  std::vector<double> sums(count);
  double weight = 0;
  const auto add_batches = [&](bool companions) {
    const std::vector<double> start = sums;
    BatchRequest request = first;
    for (int64_t done = 1; done <= batches; ++done, request.first_sample += request.global_batch) {
      const std::vector<Microbatch> batch = load_microbatches(source, request);
      const bool starts_empty = companions || !objective.traits().needs_companions;
      const Tensor totals =
          starts_empty ? backend.zeros(DType::f64, {count}) : upload(backend, start);
      companions ? evaluate_companions(executor, batch, totals) : executor.evaluate(batch, totals);
      std::vector<double> terms(count + 2);  // Then the weight, and the votes to give up.
      if (counts_batch(mesh)) {
        std::ranges::transform(backend.to_host(totals).values<double>(), start, terms.begin(),
                               std::minus());
        for (const Microbatch& microbatch : batch)
          terms[count] += companions ? 0 : objective.weight(microbatch);
      }
      terms.back() = carry_on(companions ? 0 : done) ? 0 : 1;
      all_reduce(*mesh.world, terms, Reduction::sum, "the evaluation's loss");
      if (terms.back() > 0) return false;
      for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
      weight += terms[count];
    }
    return true;
  };
  if (objective.traits().needs_companions && !add_batches(true)) return std::nullopt;
  if (!add_batches(false)) return std::nullopt;
  return Measurement{objective.score(sums, weight), weight};
}

std::optional<Measurement> evaluate_sets(Model& model, Backend& backend, Mesh& mesh,
                                         const BatchSource& source, const BatchRequest& first,
                                         int64_t batches, std::span<const std::string> names,
                                         const std::function<bool(int64_t)>& carry_on) {
  const Objective& objective = model.objective();
  SetLosses apart(source, objective, std::ssize(names));
  const int64_t count = objective.traits().totals;
  const int64_t all = apart.traits().totals;
  Executor executor = make_executor(model, backend, mesh);
  std::vector<double> sums(all + names.size());  // Then each set's weight.
  BatchRequest request = first;
  for (int64_t done = 1; done <= batches; ++done, request.first_sample += request.global_batch) {
    const Tensor totals = backend.zeros(DType::f64, {all});
    executor.evaluate(load_microbatches(apart, request), totals, &apart);
    const std::vector<double> weights = apart.take_weights();
    std::vector<double> terms(sums.size() + 1);  // Then the votes to give up.
    if (mesh.tp->rank() == 0 && mesh.pp->rank() == mesh.pp->size() - 1) {
      std::ranges::copy(backend.to_host(totals).values<double>(), terms.begin());
      std::ranges::copy(weights, terms.begin() + all);
    }
    terms.back() = carry_on(done) ? 0 : 1;
    all_reduce(*mesh.world, terms, Reduction::sum, "the evaluation's loss");
    if (terms.back() > 0) return std::nullopt;
    std::ranges::transform(sums, terms, sums.begin(), std::plus());
  }
  std::vector<double> together(count);
  std::vector<NamedLoss> by_set;
  double weight = 0;
  for (size_t set = 0; set < names.size(); ++set) {
    const auto own = std::span(sums).subspan(set * count, count);
    const double own_weight = sums[all + set];
    std::ranges::transform(together, own, together.begin(), std::plus());
    weight += own_weight;
    if (own_weight > 0) by_set.push_back({names[set], objective.score(own, own_weight).loss});
  }
  Measurement result{objective.score(together, weight), weight};
  result.score.by_set = std::move(by_set);
  return result;
}

}  // namespace bevatron
