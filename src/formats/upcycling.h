#pragma once

#include <vector>

#include "backend/backend.h"
#include "checkpoint/checkpoint.h"

namespace bevatron {

/// Gives the mixtures of `model` their start from the MLPs of `dense`, and takes those pieces out
/// of `pieces`, which live on the backend and hold the initial values for `seed`.
///
/// An MLP is cut into as many slices as it is wider than an expert, and the experts take them in
/// turn. Neighbours that make up one MLP get the same row of the router. Shared experts and the
/// router's biases keep their initial values.
void upcycle(const Checkpoint& dense, const ModelSpec& model, uint64_t seed, Backend& backend,
             std::vector<TensorPiece>& pieces);

}  // namespace bevatron
