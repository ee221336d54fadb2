#include "train/evaluation.h"

#include <algorithm>

#include "comm/collectives.h"
#include "formats/loading.h"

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

}  // namespace bevatron
