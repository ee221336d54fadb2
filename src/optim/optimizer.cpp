#include "optim/optimizer.h"

#include <algorithm>
#include <cmath>

#include "ops/step_guard.h"

namespace bevatron {
namespace {

/// Values that are not in place are widened this many at a time.
constexpr int64_t kChunkElements = int64_t{1} << 24;

bool decays(const ParamRun& run) { return run.param->spec().decays(); }

OptimizerConfig completed(OptimizerConfig config) {
  config.storage.states.resize(config.rule->states.size(), StateFormat::fp32);
  config.shard_what_must_be();
  config.copies_divide_state |= config.rule->matrices.has_value();
  return config;
}

}  // namespace

Optimizer::Optimizer(const OptimizerConfig& config, ParamStore& params, Backend& backend,
                     Mesh& mesh)
    : config_(completed(config)),
      params_(params),
      backend_(backend),
      mesh_(mesh),
      reducer_(params, backend, mesh, config_) {
  if (rule().matrices)
    matrices_.emplace(params, backend, mesh, rule().matrices->separates(config_.settings));
  const StateStorage& storage = config_.storage;
  double to_offload = 0;
  for (const Bucket& bucket : params.buckets())
    to_offload += storage.offloaded * static_cast<double>(bucket.size);
  for (size_t index = 0; index < params.buckets().size(); ++index) {
    states_.push_back(make_state(index, to_offload > 0));
    to_offload -= static_cast<double>(params.buckets()[index].size);
  }

  const bool plain =
      states_.empty() || std::ranges::all_of(states_[0].values, &StoredValues::in_place);
  cut_slices(!plain);
  held_spans_ = plain ? joined(held_, /*for_updates=*/true) : held_;
  share_spans_ = joined(share_, /*for_updates=*/false);

  largest_.resize(static_cast<size_t>(rule_state(storage.states.size())));
  for (size_t kind = 0; kind < largest_.size() && !plain; ++kind) {
    // A spare entry keeps it from being absent on a rank that holds only padding.
    if (states_[0].values[kind].scaled())
      largest_[kind] = backend.zeros(DType::f32, {std::ssize(held_) + 1});
    for (const Slice& slice : held_) {
      if (states_[slice.state].values[kind].in_place() || !has(slice, static_cast<StateKind>(kind)))
        continue;
      overwrite(slice, static_cast<StateKind>(kind), backend.zeros(DType::f32, {slice.run.count}));
    }
  }
}

// Whole multiples of the alignment, which the other elements then keep.
int64_t Optimizer::left_out(const Bucket& bucket, int64_t end, bool whole_matrix) const {
  const int64_t first = reducer_.updated_range(bucket).first;
  int64_t count = 0;
  for (const ParamRun& run : bucket.runs_within(first, end - first)) {
    if (is_whole_matrix(*run.param) != whole_matrix)
      count += run.count / kAlignedElements * kAlignedElements;
  }
  return count;
}

Optimizer::BucketState Optimizer::make_state(size_t index, bool offloaded) {
  Bucket& bucket = params_.buckets()[index];
  BucketState state{&bucket, reducer_.updated_range(bucket)};
  const int64_t count = state.range.count;
  const Tensor weights = bucket.kept_values(state.range.first, count);
  const StateStorage& storage = config_.storage;
  if (weights.dtype() == DType::f32 && storage.master == StateFormat::fp32) {
    state.values.emplace_back(backend_, weights);
  } else {
    state.values.emplace_back(backend_,
                              StoredValues::Spec{storage.master, offloaded, false, weights}, count);
  }
  state.values.emplace_back(backend_, reducer_.gradients(index));
  for (size_t own = 0; own < storage.states.size(); ++own) {
    const int64_t kept =
        count - left_out(bucket, state.range.first + count, !rule().keeps(own, false));
    state.values.emplace_back(
        backend_, StoredValues::Spec{storage.states[own], offloaded, rule().divisor == own}, kept);
  }
  return state;
}

void Optimizer::cut_slices(bool in_chunks) {
  const ExpertGrid grid = mesh_.shape.experts.value_or(ExpertGrid());
  for (size_t index = 0; index < states_.size(); ++index) {
    const Bucket& bucket = *states_[index].bucket;
    const IndexRange share = params_.share_of(bucket);
    for (const Param* param : bucket.params) {
      const bool of_experts = param->spec().of_experts;
      const IndexRange& range = states_[index].range;
      const int64_t skipped = left_out(bucket, std::min(param->offset(), range.first + range.count),
                                       is_whole_matrix(*param));
      const std::vector<int64_t> ends =
          in_chunks ? param->segment_ends() : std::vector{param->shape().count()};
      int64_t number =
          tensor_count_ + (of_experts ? mesh_.experts->rank() / grid.tp : 0) * std::ssize(ends);
      tensor_count_ += (of_experts ? grid.ep : 1) * std::ssize(ends);
      for (int64_t start = 0; const int64_t end : ends) {
        IndexRange left = overlap({param->offset() + start, end - start}, range);
        while (left.count > 0) {
          const int64_t count = in_chunks ? std::min(left.count, kChunkElements) : left.count;
          const IndexRange own = overlap({left.first, count}, share);
          if (own.count > 0 && !param->is_replica())
            share_.push_back(
                {index, {param, own.first, own.count}, std::ssize(held_), number, skipped});
          held_.push_back({index, {param, left.first, count}, std::ssize(held_), number, skipped});
          left = {left.first + count, left.count - count};
        }
        start = end;
        ++number;
      }
    }
  }
}

std::vector<Optimizer::Slice> Optimizer::joined(const std::vector<Slice>& slices,
                                                bool for_updates) const {
  const bool notes_decay = for_updates && rule().takes_undecayed;
  // All that makes an update differ from one parameter to the next.
  const auto treatment = [&](const ParamRun& run) {
    return std::tuple(notes_decay || decays(run), is_whole_matrix(*run.param),
                      run.param->spec().role == ParamRole::vocabulary);
  };
  const auto extend = [&](Slice& span, const Slice& slice) {
    const int64_t first = span.run.count;
    const bool follows = span.state == slice.state && span.run.first + first == slice.run.first &&
                         (!for_updates || treatment(span.run) == treatment(slice.run));
    if (!follows) return false;
    if (notes_decay && !decays(slice.run) && !span.undecayed.add({first, first + slice.run.count}))
      return false;
    span.run.count += slice.run.count;
    return true;
  };
  std::vector<Slice> spans;
  for (const Slice& slice : slices) {
    if (!spans.empty() && extend(spans.back(), slice)) continue;
    spans.emplace_back(slice).run.count = 0;
    extend(spans.back(), slice);
  }
  return spans;
}

int64_t Optimizer::state_bytes() const {
  int64_t bytes = params_.weight_bytes() + reducer_.bytes();
  for (const BucketState& state : states_) {
    for (const StoredValues& values : state.values) bytes += values.device_bytes();
  }
  return bytes;
}

void Optimizer::initialize(uint64_t seed) {
  initialize_masters(seed);
  publish_weights();
}

void Optimizer::initialize_masters(uint64_t seed) {
  for (const Slice& slice : held_) {
    const Tensor values = open(slice, StateKind::master);
    bevatron::initialize(backend_, slice.run.param->spec(), pieces_of(slice, values), seed);
    overwrite(slice, StateKind::master, values);
  }
}

void Optimizer::publish_weights() {
  for (const Slice& span : held_spans_) {
    const Tensor narrow = stored(span, StateKind::master).narrow(range_of(span, StateKind::master));
    if (narrow) backend_.run(Copy{open(span, StateKind::master), narrow});
  }
  for (const BucketState& state : states_) share_weights(state).wait();
}

Pending Optimizer::share_weights(const BucketState& state) {
  if (config_.sharding == OptimizerSharding::none) return {};
  Bucket& bucket = *state.bucket;
  const IndexRange shard = params_.shard_of(bucket);
  bucket.stale = shard.count < bucket.kept.count;
  if (state.range.count == shard.count) return {};
  return mesh_[bucket.groups.copies].all_gather(bucket.kept_values(shard.first, shard.count),
                                                "the gather of an updated shard");
}

void Optimizer::aim_matrices(Update update) const {
  const MatrixRule& matrix_rule = rule().matrices.value();
  for (const Slice& slice : held_spans_) {
    if (!is_whole_matrix(*slice.run.param)) continue;
    update.grad = open(slice, StateKind::gradient);
    update.states.clear();
    for (size_t state = matrix_rule.first_state; state < rule().states.size(); ++state)
      update.states.push_back(open(slice, rule_state(state)));
    matrix_rule.aim(backend_, update);
    for (size_t own = 0; own < update.states.size(); ++own) {
      const StateKind kind = rule_state(matrix_rule.first_state + own);
      require(!stored(slice, kind).scaled(), "the state of whole matrices has no scale");
      stored(slice, kind).close(update.states[own], range_of(slice, kind), {});
    }
  }
  matrices_->change_each(
      [&](size_t bucket) { return reducer_.gradients(bucket); },
      [&](const Tensor& matrix) { matrix_rule.transform(backend_, matrix, update.settings); });
}

std::vector<Tensor> Optimizer::updated(const Slice& slice, Update update, const StepRates& rates,
                                       bool trial) const {
  const bool whole_matrix = is_whole_matrix(*slice.run.param);
  std::vector<Tensor> values(largest_.size());
  for (size_t index = 0; index < values.size(); ++index) {
    const auto kind = static_cast<StateKind>(index);
    const bool of_rule = kind >= StateKind::first_of_rule;
    if (of_rule && (whole_matrix || !has(slice, kind))) continue;
    Tensor& opened = values[index] = open(slice, kind);
    if (trial && kind != StateKind::gradient && stored(slice, kind).in_place()) {
      const Tensor kept = std::exchange(opened, backend_.empty_like(opened));
      backend_.run(Copy{kept, opened});
    }
    if (of_rule) update.states.push_back(opened);
  }
  update.master = values[static_cast<int>(StateKind::master)];
  update.grad = values[static_cast<int>(StateKind::gradient)];
  if (!trial)
    update.narrow = stored(slice, StateKind::master).narrow(range_of(slice, StateKind::master));
  update.lr =
      slice.run.param->spec().role == ParamRole::vocabulary ? rates.vocabulary_lr : rates.lr;
  update.undecayed = slice.undecayed;
  update.weight_decay = decays(slice.run) || slice.undecayed.count > 0 ? rates.weight_decay : 0;
  (whole_matrix ? rule().matrices->apply : rule().apply)(backend_, update);
  return values;
}

// A scale must not depend on how its tensor is divided, so it takes the new values of all ranks.
// Computing those twice spares keeping them in fp32 meanwhile.
std::vector<Tensor> Optimizer::measure(const Update& update, const StepRates& rates) const {
  const auto kinds = std::ssize(largest_);
  const Tensor by_tensor = backend_.zeros(DType::f32, {kinds * tensor_count_});
  for (const Slice& slice : held_) {
    const std::vector<Tensor> values = updated(slice, update, rates, /*trial=*/true);
    for (int64_t kind = 0; kind < kinds; ++kind) {
      if (!largest_[kind] || !values[kind]) continue;
      const int64_t row = kind * tensor_count_ + slice.tensor;
      backend_.run(LargestMagnitude{values[kind], by_tensor.slice_rows(row, 1)});
    }
  }
  for (Communicator* group : {mesh_.tp.get(), mesh_.gradients.get()})
    group->all_reduce(by_tensor, Reduction::max, "the magnitudes of the optimizer's state").wait();
  std::vector<Tensor> largest(kinds);
  for (int64_t kind = 0; kind < kinds; ++kind) {
    if (largest_[kind]) largest[kind] = by_tensor.slice_rows(kind * tensor_count_, tensor_count_);
  }
  return largest;
}

void Optimizer::step(const StepRates& rates, double grad_scale, const Tensor& guard) {
  const Update update{.guard = {guard, grad_scale, config_.clip_norm},
                      .step = ++steps_,
                      .settings = config_.settings};
  if (matrices_) aim_matrices(update);
  const bool any_scaled = std::ranges::any_of(largest_, [](const Tensor& t) { return bool(t); });
  const std::vector<Tensor> measured = any_scaled ? measure(update, rates) : largest_;
  std::vector<Pending> gathers;
  auto slice = held_spans_.begin();
  for (size_t index = 0; index < states_.size(); ++index) {
    for (; slice != held_spans_.end() && slice->state == index; ++slice) {
      const std::vector<Tensor> values = updated(*slice, update, rates, /*trial=*/false);
      for (size_t kind = 0; kind < values.size(); ++kind) {
        if (!values[kind]) continue;
        const Tensor largest = largest_of(*slice, static_cast<StateKind>(kind));
        if (largest) backend_.run(Copy{measured[kind].slice_rows(slice->tensor, 1), largest});
        states_[index].values[kind].close(values[kind],
                                          range_of(*slice, static_cast<StateKind>(kind)), largest);
      }
    }
    gathers.push_back(share_weights(states_[index]));
  }
  for (Pending& gather : gathers) gather.wait();
}

bool Optimizer::settle_step(std::span<const double> guard, double grad_scale) {
  const bool applied = !std::isnan(guarded_grad_scale(guard.data(), grad_scale, config_.clip_norm));
  if (!applied) --steps_;
  return applied;
}

void Optimizer::edit_held(StateKind kind, const PieceVisitor& edit) {
  std::vector<Slice> at_once;
  for (const Slice& slice : held_) {
    if (!has(slice, kind)) continue;
    if (stored(slice, kind).in_place()) {
      at_once.push_back(slice);
      continue;
    }
    const Tensor values = open(slice, kind);
    edit(pieces_of(slice, values));
    overwrite(slice, kind, values);
  }
  if (!at_once.empty()) edit(pieces(at_once, kind));
}

void Optimizer::read_share(StateKind kind, const PieceVisitor& read) const {
  for (const Slice& slice : share_) {
    if (has(slice, kind)) read(pieces_of(slice, open(slice, kind)));
  }
}

// Offloading starts with the first bucket.
bool Optimizer::in_place(StateKind kind) const {
  return states_.empty() || states_.front().values[static_cast<int>(kind)].in_place();
}

void Optimizer::add_squares(StateKind kind, const Tensor& total) const {
  for (const Slice& span : share_for_ops(kind)) backend_.run(SumSquares{open(span, kind), total});
}

void Optimizer::add_zeros(StateKind kind, const Tensor& total) const {
  for (const Slice& span : share_for_ops(kind)) backend_.run(CountZeros{open(span, kind), total});
}

const StoredValues& Optimizer::stored(const Slice& slice, StateKind kind) const {
  return states_[slice.state].values[static_cast<int>(kind)];
}

bool Optimizer::has(const Slice& slice, StateKind kind) const {
  const int state = static_cast<int>(kind) - static_cast<int>(StateKind::first_of_rule);
  return state < 0 || rule().keeps(state, is_whole_matrix(*slice.run.param));
}

IndexRange Optimizer::range_of(const Slice& slice, StateKind kind) const {
  const int64_t skipped = kind >= StateKind::first_of_rule ? slice.left_out : 0;
  return {slice.run.first - states_[slice.state].range.first - skipped, slice.run.count};
}

Tensor Optimizer::largest_of(const Slice& slice, StateKind kind) const {
  const Tensor& all = largest_[static_cast<int>(kind)];
  return all ? all.slice_rows(slice.held, 1) : Tensor();
}

Tensor Optimizer::open(const Slice& slice, StateKind kind) const {
  return stored(slice, kind).open(range_of(slice, kind), largest_of(slice, kind));
}

// Its scale is no coarser than the whole tensor's, so what a step has rounded comes back exactly.
void Optimizer::overwrite(const Slice& slice, StateKind kind, const Tensor& values) {
  const Tensor largest = largest_of(slice, kind);
  if (largest) {
    backend_.run(Fill{largest, 0});
    backend_.run(LargestMagnitude{values, largest});
  }
  stored(slice, kind).close(values, range_of(slice, kind), largest);
}

std::vector<TensorPiece> Optimizer::pieces_of(const Slice& slice, const Tensor& values) {
  return slice.run.param->pieces(values, slice.run.first - slice.run.param->offset());
}

std::vector<TensorPiece> Optimizer::pieces(const std::vector<Slice>& slices, StateKind kind) const {
  std::vector<TensorPiece> all;
  for (const Slice& slice : slices) {
    if (has(slice, kind))
      std::ranges::move(pieces_of(slice, open(slice, kind)), std::back_inserter(all));
  }
  return all;
}

}  // namespace bevatron
