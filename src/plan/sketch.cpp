#include "plan/sketch.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace bevatron {
namespace {

constexpr double kGradientBytes = 4;
/// Of a microbatch's time, without recomputation.
constexpr double kForwardShare = 1.0 / 3;

/// Of the model cut down to `layers`, of which the first `with_experts` have experts.
PartCost cost_of_stub(TrainConfig config, int64_t layers, int64_t with_experts,
                      std::span<const Sample> samples, const Hardware& hardware) {
  config.model.layers = layers;
  config.model.expert_layers = LayerSet::every(with_experts, 1);
  config.model.look_ahead = {};
  config.execution.pipeline = {};
  if (auto& fp8 = config.execution.fp8) fp8->wide_first_layers = fp8->wide_last_layers = 0;
  config.optimizer = {};
  MeshShape& mesh = config.mesh;
  const int grid = mesh.experts.value_or(ExpertGrid()).size();
  mesh.dp = grid / std::gcd(grid, mesh.tp * mesh.cp);
  mesh.pp = mesh.shard_copies = 1;
  // Steps of one microbatch and of two stand for a longer one. They differ by a microbatch alone.
  constexpr int64_t kMicrobatches = 3;
  config.schedule.fix_batch(kMicrobatches * config.schedule.micro_batch * mesh.dp);
  const Rehearsal rehearsal(config, samples, hardware.rates);
  const RehearsedRank rank = std::move(rehearsal.run_pipeline(0).front());
  const std::vector<double> marks = replay(mesh, {&rank.trace, 1}, hardware.network);
  const double seconds = (rehearsal.per_step(marks) - (marks[1] - marks[0])) / (kMicrobatches - 1);
  const int64_t elements = rank.memory.weights / size_of(config.execution.dtype);
  return {seconds, static_cast<double>(rank.memory.activations),
          static_cast<double>(elements - rank.expert_elements),
          static_cast<double>(rank.expert_elements)};
}

/// What weights cost beyond the passes through them: memory, and the time of their transfers.
struct WeightCost {
  double state_bytes = 0;
  double offloaded_bytes = 0;
  double whole_bytes = 0;  ///< Of the weights and gradients that are whole only while in use.
  double gather_seconds = 0;
  double scatter_seconds = 0;
  double sum_of_sets_seconds = 0;
  double update_seconds = 0;

  void add(double count, const WeightCost& other) {
    state_bytes += count * other.state_bytes;
    offloaded_bytes += count * other.offloaded_bytes;
    whole_bytes += count * other.whole_bytes;
    gather_seconds += count * other.gather_seconds;
    scatter_seconds += count * other.scatter_seconds;
    sum_of_sets_seconds += count * other.sum_of_sets_seconds;
    update_seconds += count * other.update_seconds;
  }
};

class Sketcher {
 public:
  Sketcher(const TrainConfig& run, const LayoutChoice& choice, const ModelParts& kept,
           const ModelParts& recomputed, const Hardware& hardware)
      : run_(run), choice_(choice), kept_(kept), recomputed_(recomputed), hardware_(hardware) {
    mesh_.shard_copies = choice.sharding.sets;
    dense_ = cost_of(kept.dense);
    if (run.model.has_experts()) mixture_ = cost_of(kept.mixture);
    end_ = cost_of(PartCost().plus(run.model.tied_output ? 1 : 0.5, kept.rest));
  }

  /// The stages between those that it looks at are taken to be no worse.
  Sketch sketch() const {
    Sketch most;
    for (const int stage : std::set{0, std::min(1, mesh_.pp - 1), mesh_.pp - 1}) {
      const Sketch own = sketch_stage(stage);
      most = {std::max(most.seconds, own.seconds), std::max(most.peak_bytes, own.peak_bytes),
              std::max(most.offloaded_bytes, own.offloaded_bytes)};
    }
    return most;
  }

 private:
  bool shards(OptimizerSharding stage) const { return choice_.sharding.stage >= stage; }

  double seconds_for(TransferKind kind, DType dtype, double count, const RankGroup& group) const {
    if (group.size == 1) return 0;
    Transfer transfer{.kind = kind, .dtype = dtype, .count = std::llround(count)};
    if (kind == TransferKind::all_to_all) {
      transfer.partners = group.size - 1;
      transfer.scattered_bytes = transfer.count * size_of(dtype) / group.size * transfer.partners;
    }
    return hardware_.network.seconds_for(transfer, group);
  }

  WeightCost cost_of(const PartCost& part) const {
    WeightCost cost = cost_of(part.elements, Group::shards, Group::shard_copies);
    if (part.expert_elements > 0)
      cost.add(1, cost_of(part.expert_elements, Group::expert_shards, Group::expert_shard_copies));
    return cost;
  }

  WeightCost cost_of(double elements, Group shards_purpose, Group sets_purpose) const {
    using enum TransferKind;
    const RankGroup group = group_of(mesh_, shards_purpose);
    const RankGroup sets = group_of(mesh_, sets_purpose);
    const DType dtype = run_.execution.dtype;
    const auto weight_bytes = static_cast<double>(size_of(dtype));
    const bool divide = choice_.sharding.sets_divide_state;
    const double shard = elements / group.size;
    const double updated = divide ? shard / sets.size : shard;
    const double state = updated * optimizer_bytes_per_weight(run_);

    WeightCost cost;
    if (hardware_.is_gpu())
      cost.offloaded_bytes = state * (choice_.offloads ? 1 : run_.optimizer.storage.offloaded);
    cost.state_bytes = state - cost.offloaded_bytes;
    for (const auto& [stage, bytes] : {std::pair{OptimizerSharding::gradients, kGradientBytes},
                                       std::pair{OptimizerSharding::weights, weight_bytes}}) {
      const bool is_sharded = shards(stage) && group.size > 1;
      cost.state_bytes += bytes * (is_sharded ? shard : elements);
      cost.whole_bytes += is_sharded ? bytes * elements : 0;
    }
    cost.gather_seconds = seconds_for(all_gather, dtype, elements, group);
    cost.scatter_seconds = run_.optimizer.narrow_gradients
                               ? seconds_for(all_to_all, DType::bf16, elements, group)
                               : seconds_for(reduce_scatter, DType::f32, elements, group);
    cost.sum_of_sets_seconds = seconds_for(divide ? reduce_scatter : sum, DType::f32, shard, sets);
    cost.update_seconds =
        (2 * state + updated * (2 * kGradientBytes + weight_bytes)) / hardware_.rates.bytes;
    if (divide) cost.update_seconds += seconds_for(all_gather, dtype, shard, sets);
    if (cost.offloaded_bytes > 0)
      cost.update_seconds += 2 * cost.offloaded_bytes / hardware_.rates.host_bytes;
    return cost;
  }

  /// A stage's layers: how many there are, and how many of them have experts.
  std::pair<double, double> layers_of(int stage) const {
    const ModelSpec& model = run_.model;
    int64_t layers = stage == mesh_.pp - 1 ? model.look_ahead.depths : 0;
    int64_t mixtures = model.expert_layers.contains(model.layers - 1) ? layers : 0;
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      const auto [first, count] =
          layers_of_stage(model.layers, choice_.pipeline, {stage, mesh_.pp, chunk, chunks_});
      layers += count;
      for (int64_t layer = first; layer < first + count && model.has_experts(); ++layer)
        mixtures += model.expert_layers.contains(layer) ? 1 : 0;
    }
    return {static_cast<double>(layers), static_cast<double>(mixtures)};
  }

  double recomputed_share(double layers) const {
    const Recompute& recompute = choice_.recompute;
    if (recompute.mode != RecomputeMode::block)
      return recompute.mode == RecomputeMode::none ? 0 : 1;
    return std::min(static_cast<double>(recompute.layers * chunks_) / layers, 1.0);
  }

  /// The microbatches whose activations the stage holds at once.
  double in_flight(int stage) const {
    const int later = mesh_.pp - stage - 1;
    const int passes = chunks_ == 1 ? later + 1 : 2 * later + (chunks_ - 1) * mesh_.pp + 1;
    return std::min(microbatches_, static_cast<double>(passes) / chunks_);
  }

  /// Of a microbatch's states, from one stage to the next.
  double message_seconds() const {
    const int64_t values = choice_.micro_batch * run_.schedule.seq_length * run_.model.hidden /
                           mesh_.cp / (choice_.sequence_parallel ? mesh_.tp : 1);
    const RankGroup ends{0, mesh_.stage_size() * (mesh_.pp - 1), std::min(mesh_.pp, 2)};
    return seconds_for(TransferKind::send, run_.execution.dtype, static_cast<double>(values), ends);
  }

  /// `end` is the part of `weights` that no pass hides: what a stage needs first and finishes last.
  double step_seconds(double forward, double backward, const WeightCost& weights,
                      const WeightCost& end) const {
    const double gather = weights.gather_seconds;
    const double scatter = weights.scatter_seconds;
    // Where transfers launch in order, one that queues holds up those that divide a layer.
    const bool held_up = hardware_.network.launches_in_order &&
                         mesh_.tp * mesh_.cp * mesh_.experts.value_or(ExpertGrid()).size() > 1;
    const double idle = (mesh_.pp - 1.0) / chunks_;
    double once =
        weights.update_seconds + end.gather_seconds + end.scatter_seconds + end.sum_of_sets_seconds;
    if (shards(OptimizerSharding::weights)) {
      forward = std::max(forward, gather);
      backward = std::max(backward + (held_up ? scatter : 0), gather + scatter);
    } else {
      // What delays a stage's first forward pass, or its last backward pass, delays the next stage.
      once += (1 + idle) * std::max(gather - forward, 0.0);
      const double exposed = std::max(scatter - backward, 0.0);
      if (shards(OptimizerSharding::gradients)) {
        backward += exposed;
      } else {
        once += (held_up ? 1 + idle : 1) * exposed;
      }
    }
    once += std::max(weights.sum_of_sets_seconds - backward, 0.0);
    const double messages = 2 * (microbatches_ + mesh_.pp - 1) * message_seconds();
    return (microbatches_ + idle) * (forward + backward) + messages + once;
  }

  Sketch sketch_stage(int stage) const {
    const auto [layers, mixtures] = layers_of(stage);
    const auto all_layers = [mixtures = mixtures,
                             dense = layers - mixtures](const ModelParts& parts) {
      return PartCost().plus(dense, parts.dense).plus(mixtures, parts.mixture);
    };
    const double share = recomputed_share(layers);
    const PartCost kept = all_layers(kept_);
    const PartCost passes = PartCost().plus(1 - share, kept).plus(share, all_layers(recomputed_));

    const bool is_last = stage == mesh_.pp - 1;
    const int ends = (stage == 0 ? 1 : 0) + (is_last ? 1 : 0);
    WeightCost weights;
    weights.add(layers - mixtures, dense_);
    weights.add(mixtures, mixture_);
    weights.add(run_.model.tied_output ? std::min(ends, 1) : ends, end_);
    const WeightCost& layer = mixtures > 0 ? mixture_ : dense_;

    const double output = is_last ? kept_.rest.seconds : 0;
    const double forward = kForwardShare * (kept.seconds + output);
    const double whole =
        layer.whole_bytes + std::max(layer.whole_bytes, ends > 0 ? end_.whole_bytes : 0);
    const double running = (share > 0 ? recomputed_ : kept_).rest.activations;
    return {step_seconds(forward, passes.seconds + output - forward, weights,
                         stage == 0 ? end_ : layer),
            weights.state_bytes + whole + in_flight(stage) * passes.activations + running,
            weights.offloaded_bytes};
  }

  const TrainConfig& run_;
  const LayoutChoice& choice_;
  const ModelParts& kept_;
  const ModelParts& recomputed_;
  const Hardware& hardware_;
  MeshShape mesh_ = choice_.mesh;
  int chunks_ = choice_.pipeline.chunks_per_rank;
  double microbatches_ = static_cast<double>(run_.schedule.global_batch) /
                         static_cast<double>(choice_.micro_batch * mesh_.dp);
  WeightCost dense_;
  WeightCost mixture_;
  WeightCost end_;  ///< The embedding, or the output layer.
};

}  // namespace

PartCost PartCost::plus(double count, const PartCost& other) const {
  return {seconds + count * other.seconds, activations + count * other.activations,
          elements + count * other.elements, expert_elements + count * other.expert_elements};
}

ModelParts measure_parts(const TrainConfig& config, std::span<const Sample> samples,
                         const Hardware& hardware) {
  const ModelSpec& model = config.model;
  const int64_t routed = model.has_experts() ? 1 : 0;
  const PartCost one = cost_of_stub(config, 1, routed, samples, hardware);
  const auto second_layer = [&](int64_t with_experts) {
    return cost_of_stub(config, 2, with_experts, samples, hardware).plus(-1, one);
  };
  const PartCost mixture = model.has_experts() ? second_layer(2) : PartCost();
  // A few dense layers are not worth a rehearsal, and are taken to be like the others.
  const bool few_dense = 10 * (model.layers - model.expert_layers.size()) < model.layers;
  const PartCost dense = few_dense ? mixture : second_layer(routed);
  return {dense, mixture, one.plus(-1, model.has_experts() ? mixture : dense)};
}

Sketch sketch_run(const TrainConfig& run, const LayoutChoice& choice, const ModelParts& kept,
                  const ModelParts& recomputed, const Hardware& hardware) {
  return Sketcher(run, choice, kept, recomputed, hardware).sketch();
}

double optimizer_bytes_per_weight(const TrainConfig& run) {
  const auto bytes_of = [](StateFormat format) {
    return format == StateFormat::fp32 ? 4.0 : format == StateFormat::fp8 ? 1.0 : 2.0;
  };
  const StateStorage& storage = run.optimizer.storage;
  const bool is_own_master =
      run.execution.dtype == DType::f32 && storage.master == StateFormat::fp32;
  double bytes = is_own_master ? 0 : bytes_of(storage.master);
  const UpdateRule& rule = *run.optimizer.rule;
  for (size_t state = 0; state < rule.states.size(); ++state) {
    if (!rule.keeps(state, /*whole_matrix=*/true)) continue;
    bytes += bytes_of(state < storage.states.size() ? storage.states[state] : StateFormat::fp32);
  }
  return bytes;
}

}  // namespace bevatron
