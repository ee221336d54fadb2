#pragma once

#include <functional>
#include <optional>

#include "base/log.h"
#include "models/model.h"
#include "pipeline/executor.h"

namespace bevatron {

struct Measurement {
  Score score;
  double weight = 0;  ///< The tokens or records that it is the mean of.
};

/// Fills the weights of an allocated model that runs under frozen_execution(). Collective.
void read_frozen_model(Model& model, const FrozenModel& source, Backend& backend,
                       Communicator& world, const Log& log);

Executor make_executor(Model& model, Backend& backend, Mesh& mesh);

/// Whether this is the one rank of its replica that adds the batch to sums over the world.
bool counts_batch(const Mesh& mesh);

/// The request for this rank's part of a global batch.
BatchRequest batch_request(const Model& model, const Mesh& mesh, int64_t first_sample,
                           int64_t global_batch, int64_t micro_batch);

/// Adds the companions of this rank's part of a batch to its totals.
void evaluate_companions(Executor& executor, std::span<const Microbatch> batch,
                         const Tensor& totals);
/// Gives every rank the sum of all replicas' totals, on the device.
void share_totals(Backend& backend, const Mesh& mesh, const Tensor& totals);

/// The loss over `batches` consecutive global batches, from `first` on. After each it calls
/// `carry_on(batches done)`; if that is false on any rank, all give up and return nothing.
/// The companions of all batches count as one batch's, so that no layout changes the result.
std::optional<Measurement> evaluate(Model& model, Backend& backend, Mesh& mesh,
                                    const BatchSource& source, const BatchRequest& first,
                                    int64_t batches, const std::function<bool(int64_t)>& carry_on);

/// The same for a blend, with the loss of each of its sets too, which have these `names`.
std::optional<Measurement> evaluate_sets(Model& model, Backend& backend, Mesh& mesh,
                                         const BatchSource& source, const BatchRequest& first,
                                         int64_t batches, std::span<const std::string> names,
                                         const std::function<bool(int64_t)>& carry_on);

}  // namespace bevatron
