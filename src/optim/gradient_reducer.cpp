#include "optim/gradient_reducer.h"

namespace bevatron {
namespace {

// Where gradients are sharded, whole buckets exist only while they travel.
constexpr size_t kMaxWholeBuckets = 2;

}  // namespace

GradientReducer::GradientReducer(ParamStore& params, Backend& backend, Mesh& mesh,
                                 OptimizerSharding sharding)
    : buckets_(params.buckets()),
      backend_(backend),
      mesh_(mesh),
      sharding_(std::max(mesh.shards->size(), mesh.expert_copies->size()) > 1
                    ? sharding
                    : OptimizerSharding::none),
      has_reduced_(buckets_.size()) {
  for (Bucket& bucket : buckets_) {
    const auto [first, count] = updated_range(bucket);
    if (sharding_ == OptimizerSharding::gradients) {
      reduced_.push_back(backend.empty(DType::f32, {count}));
    } else {
      bucket.grads = backend.zeros(DType::f32, {bucket.size});
      reduced_.push_back(bucket.grads.slice_rows(first, count));
    }
  }
}

std::pair<int64_t, int64_t> GradientReducer::updated_range(const Bucket& bucket) const {
  if (sharding_ == OptimizerSharding::none) return {0, bucket.size};
  const Communicator& shards = mesh_[bucket.groups.shards];
  require(&shards == &mesh_[bucket.groups.gradients] || mesh_[bucket.groups.gradients].size() == 1,
          "all who sum a gradient get a shard of it");
  const int64_t count = bucket.size / shards.size();
  return {shards.rank() * count, count};
}

void GradientReducer::on_gradients(size_t first, size_t end, bool last_microbatch) {
  if (!last_microbatch && sharding_ != OptimizerSharding::gradients) return;
  for (size_t bucket = buckets_.size(); bucket-- > 0;) {
    if (buckets_[bucket].first_param >= first && buckets_[bucket].first_param < end) start(bucket);
  }
}

void GradientReducer::start(size_t bucket) {
  constexpr std::string_view kWhat = "the data-parallel gradient sum";
  buckets_[bucket].close_gradients();
  const Tensor grads = buckets_[bucket].grads;
  Communicator& ranks = mesh_[buckets_[bucket].groups.gradients];
  in_flight_.push_back({bucket, grads,
                        sharding_ == OptimizerSharding::none
                            ? ranks.all_reduce(grads, Reduction::sum, kWhat)
                            : ranks.reduce_scatter(grads, kWhat)});
  if (sharding_ != OptimizerSharding::gradients) return;
  buckets_[bucket].grads = {};
  if (in_flight_.size() >= kMaxWholeBuckets) complete_oldest();
}

void GradientReducer::complete_oldest() {
  InFlight& oldest = in_flight_.front();
  oldest.pending.wait();
  if (sharding_ == OptimizerSharding::gradients) {
    const Tensor& sum = reduced_[oldest.bucket];
    const auto [first, count] = updated_range(buckets_[oldest.bucket]);
    const auto as_rows = [&](const Tensor& flat) {
      return flat.reshape({flat.rows() / kAlignedElements, kAlignedElements});
    };
    backend_.run(DropoutAdd{.x = as_rows(oldest.grads.slice_rows(first, count)),
                            .residual = has_reduced_[oldest.bucket] ? as_rows(sum) : Tensor(),
                            .out = as_rows(sum)});
    has_reduced_[oldest.bucket] = true;
  }
  in_flight_.pop_front();
}

void GradientReducer::finish() {
  while (!in_flight_.empty()) complete_oldest();
  has_reduced_.assign(buckets_.size(), false);
  sum_partial_gradients();
  for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    if (buckets_[bucket].params.front()->spec().tie == Tie::none) continue;
    mesh_.pipeline_ends
        ->all_reduce(reduced_[bucket], Reduction::sum, "the tied embedding's gradient")
        .wait();
  }
}

// They are many and small, so they travel together.
void GradientReducer::sum_partial_gradients() {
  std::vector<Tensor> parts;
  int64_t total = 0;
  for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    const auto [first, count] = updated_range(buckets_[bucket]);
    for (const ParamRun& run : buckets_[bucket].runs_within(first, count)) {
      if (!run.param->spec().partial_gradient) continue;
      parts.push_back(reduced_[bucket].slice_rows(run.first - first, run.count));
      total += run.count;
    }
  }
  if (parts.empty()) return;
  const Tensor joined = backend_.empty(DType::f32, {total});
  const auto for_each_part = [&](const auto& action) {
    int64_t at = 0;
    for (const Tensor& part : parts) {
      action(part, joined.slice_rows(at, part.rows()));
      at += part.rows();
    }
  };
  for_each_part([&](const Tensor& part, const Tensor& place) { backend_.run(Copy{part, place}); });
  mesh_.tp->all_reduce(joined, Reduction::sum, "the sequence-parallel gradient sum").wait();
  for_each_part([&](const Tensor& part, const Tensor& place) { backend_.run(Copy{place, part}); });
}

}  // namespace bevatron
