#include "optim/optimizer.h"

#include <cmath>

#include "ops/step_guard.h"

namespace bevatron {
namespace {

bool decays(const ParamRun& run) { return run.param->spec().cols > 1; }

}  // namespace

Optimizer::Optimizer(const OptimizerConfig& config, ParamStore& params, Backend& backend,
                     Mesh& mesh)
    : config_(config),
      backend_(backend),
      mesh_(mesh),
      reducer_(params, backend, mesh, config.sharding) {
  for (const Bucket& bucket : params.buckets()) {
    const size_t index = states_.size();
    const auto [first, count] = reducer_.updated_range(bucket);
    const Tensor weights = bucket.weights.slice_rows(first, count);
    const bool narrow = weights.dtype() != DType::f32;
    const auto zeros = [&, size = count] { return backend.zeros(DType::f32, {size}); };
    states_.push_back({&bucket,
                       first,
                       narrow ? weights : Tensor(),
                       {narrow ? zeros() : weights, reducer_.gradients(index)}});
    std::generate_n(std::back_inserter(states_.back().values), rule().states.size(), zeros);

    for (const ParamRun& run : bucket.runs_within(first, count)) held_.push_back({index, run});
    const Communicator& shards = mesh[bucket.groups.shards];
    const int64_t shard = bucket.size / shards.size();
    for (const ParamRun& run : bucket.runs_within(shards.rank() * shard, shard)) {
      if (!run.param->is_replica()) share_.push_back({index, run});
    }
  }
  held_spans_ = joined(held_, /*by_decay=*/true);
  share_spans_ = joined(share_, /*by_decay=*/false);
}

std::vector<Optimizer::Slice> Optimizer::joined(const std::vector<Slice>& slices, bool by_decay) {
  std::vector<Slice> spans;
  for (const Slice& slice : slices) {
    const auto continues = [&](const Slice& span) {
      return span.state == slice.state && span.run.first + span.run.count == slice.run.first &&
             (!by_decay || decays(span.run) == decays(slice.run));
    };
    if (!spans.empty() && continues(spans.back())) {
      spans.back().run.count += slice.run.count;
    } else {
      spans.push_back(slice);
    }
  }
  return spans;
}

int64_t Optimizer::state_bytes(const OptimizerConfig& config, const ParamStore& params) {
  const int64_t all = params.element_count();
  int64_t updated = 0;
  for (const Bucket& bucket : params.buckets()) {
    const bool whole = config.sharding == OptimizerSharding::none;
    updated += bucket.size / (whole ? 1 : params.place_in(bucket.groups.shards).second);
  }
  const int64_t gradients = config.sharding == OptimizerSharding::gradients ? updated : all;
  const int64_t fp32_copies =
      std::ssize(config.rule->states) + (params.dtype() == DType::f32 ? 0 : 1);
  return (all + params.frozen_element_count()) * size_of(params.dtype()) +
         size_of(DType::f32) * (gradients + fp32_copies * updated);
}

void Optimizer::initialize(uint64_t seed) {
  for (const Slice& slice : held_) {
    bevatron::initialize(backend_, slice.run.param->spec(), pieces_of(slice, StateKind::master),
                         seed);
  }
  publish_weights();
}

void Optimizer::publish_weights() {
  for (const BucketState& state : states_) {
    if (state.narrow)
      backend_.run(Copy{state.values[static_cast<int>(StateKind::master)], state.narrow});
    share_weights(state).wait();
  }
}

Pending Optimizer::share_weights(const BucketState& state) {
  if (config_.sharding == OptimizerSharding::none) return {};
  return mesh_[state.bucket->groups.shards].all_gather(state.bucket->weights,
                                                       "the gather of updated weights");
}

void Optimizer::step(double lr, double weight_decay, double grad_scale, const Tensor& guard) {
  ++steps_;
  std::vector<Pending> gathers;
  auto slice = held_spans_.begin();
  for (size_t index = 0; index < states_.size(); ++index) {
    const BucketState& state = states_[index];
    for (; slice != held_spans_.end() && slice->state == index; ++slice) {
      const ParamRun& run = slice->run;
      Update update{.master = values_of(*slice, StateKind::master),
                    .grad = values_of(*slice, StateKind::gradient),
                    .narrow = state.narrow
                                  ? state.narrow.slice_rows(run.first - state.first, run.count)
                                  : Tensor(),
                    .guard = {guard, grad_scale, config_.clip_norm},
                    .lr = lr,
                    .weight_decay = decays(run) ? weight_decay : 0,
                    .step = steps_,
                    .settings = config_.settings};
      for (size_t kind = 0; kind < rule().states.size(); ++kind) {
        update.states.push_back(values_of(*slice, rule_state(kind)));
      }
      rule().apply(backend_, update);
    }
    gathers.push_back(share_weights(state));
  }
  for (Pending& gather : gathers) gather.wait();
}

bool Optimizer::settle_step(std::span<const double> guard, double grad_scale) {
  const bool applied = !std::isnan(guarded_grad_scale(guard.data(), grad_scale, config_.clip_norm));
  if (!applied) --steps_;
  return applied;
}

void Optimizer::add_squares(StateKind kind, const Tensor& total) const {
  for (const Slice& span : share_spans_) backend_.run(SumSquares{values_of(span, kind), total});
}

void Optimizer::add_zeros(StateKind kind, const Tensor& total) const {
  for (const Slice& span : share_spans_) backend_.run(CountZeros{values_of(span, kind), total});
}

Tensor Optimizer::values_of(const Slice& slice, StateKind kind) const {
  const BucketState& state = states_[slice.state];
  return state.values[static_cast<int>(kind)].slice_rows(slice.run.first - state.first,
                                                         slice.run.count);
}

std::vector<TensorPiece> Optimizer::pieces_of(const Slice& slice, StateKind kind) const {
  const Param& param = *slice.run.param;
  return param.pieces(values_of(slice, kind), slice.run.first - param.offset());
}

std::vector<TensorPiece> Optimizer::pieces(const std::vector<Slice>& slices, StateKind kind) const {
  std::vector<TensorPiece> all;
  for (const Slice& slice : slices) {
    for (TensorPiece& piece : pieces_of(slice, kind)) all.push_back(std::move(piece));
  }
  return all;
}

}  // namespace bevatron
