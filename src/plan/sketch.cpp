#include "plan/sketch.h"

#include <algorithm>

#include "plan/forecast.h"

namespace bevatron {
namespace {

/// What a part of the model costs a rank.
struct PartCost {
  double seconds = 0;  ///< In a step.
  double state = 0;
  double activations = 0;  ///< For one microbatch.

  PartCost plus(double count, const PartCost& other) const {
    return {seconds + count * other.seconds, state + count * other.state,
            activations + count * other.activations};
  }
};

/// Of the model cut down to `layers`, of which the first `with_experts` have experts.
PartCost cost_of_stub(TrainConfig config, int64_t layers, int64_t with_experts,
                      std::span<const Sample> samples, const Hardware& hardware) {
  config.model.layers = layers;
  config.model.expert_layers = LayerSet::every(with_experts, 1);
  config.model.look_ahead = {};
  config.mesh.pp = 1;
  config.execution.pipeline = {};
  const Forecast forecast = forecast_run(config, samples, hardware, Coverage::one_pipeline);
  const RankMemory& memory = forecast.stages.front();
  return {forecast.estimated_seconds, static_cast<double>(memory.state()),
          static_cast<double>(memory.activations)};
}

}  // namespace

std::optional<Sketch> sketch_run(const TrainConfig& config, std::span<const Sample> samples,
                                 const Hardware& hardware) {
  const ModelSpec& model = config.model;
  if (model.retro || model.vision) return std::nullopt;
  const int64_t routed = model.has_experts() ? 1 : 0;
  const PartCost one = cost_of_stub(config, 1, routed, samples, hardware);
  const auto second_layer = [&](int64_t with_experts) {
    return cost_of_stub(config, 2, with_experts, samples, hardware).plus(-1, one);
  };
  const PartCost mixture = model.has_experts() ? second_layer(2) : PartCost();
  // A few dense layers are not worth a rehearsal, and are taken to be like the others.
  const bool few_dense = 10 * (model.layers - model.expert_layers.size()) < model.layers;
  const PartCost dense = few_dense ? mixture : second_layer(routed);
  // The embedding and the output layer, and the memory that a layer needs only while it runs.
  const PartCost rest = one.plus(-1, model.has_experts() ? mixture : dense);

  const int stages = config.mesh.pp;
  const int64_t microbatches = microbatches_per_rank(config);
  const double share_of_an_end = stages == 1 || model.tied_output ? 1 : 0.5;
  Sketch sketch;
  for (int stage = 0; stage < stages; ++stage) {
    const auto [first, count] =
        layers_of_stage(model.layers, config.execution.pipeline, {stage, stages});
    PartCost cost;
    for (int64_t layer = first; layer < first + count; ++layer) {
      cost = cost.plus(1, model.expert_layers.contains(layer) ? mixture : dense);
    }
    if (stage == 0 || stage == stages - 1) cost.state += share_of_an_end * rest.state;
    if (stage == stages - 1) cost.seconds += rest.seconds;
    const auto in_flight = static_cast<double>(std::min<int64_t>(microbatches, stages - stage));
    sketch.seconds = std::max(sketch.seconds, cost.seconds);
    sketch.state_bytes = std::max(sketch.state_bytes, cost.state);
    sketch.peak_bytes =
        std::max(sketch.peak_bytes, cost.state + in_flight * cost.activations + rest.activations);
  }
  sketch.seconds *= 1 + (stages - 1) / static_cast<double>(microbatches);
  return sketch;
}

}  // namespace bevatron
