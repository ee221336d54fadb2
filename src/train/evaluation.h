#pragma once

#include <functional>
#include <optional>

#include "models/model.h"
#include "pipeline/executor.h"

namespace bevatron {

/// The masked sum of the losses, and that of the mask.
struct LossSum {
  double loss = 0;
  double weight = 0;

  double mean() const { return weight > 0 ? loss / weight : 0; }
};

Executor make_executor(Model& model, Backend& backend, Mesh& mesh);

/// Whether this is the one rank of its replica that adds the batch to sums over the world.
bool counts_batch(const Mesh& mesh);

/// The request for this rank's part of a global batch.
BatchRequest batch_request(const Model& model, const Mesh& mesh, int64_t first_sample,
                           int64_t global_batch, int64_t micro_batch);

/// The loss over `batches` consecutive global batches, from `first` on. After each it calls
/// `carry_on(batches done)`; if that is false on any rank, all give up and return nothing.
std::optional<LossSum> evaluate(Model& model, Backend& backend, Mesh& mesh,
                                const BatchSource& source, const BatchRequest& first,
                                int64_t batches, const std::function<bool(int64_t)>& carry_on);

}  // namespace bevatron
