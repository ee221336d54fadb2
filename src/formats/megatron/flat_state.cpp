#include "formats/megatron/flat_state.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "base/numbers.h"

namespace bevatron::megatron {
namespace {

constexpr int64_t kParameterAlignment = 64;

/// What decides where Megatron ends a bucket.
struct BucketRule {
  int64_t limit = kMaxElements;  ///< A bucket ends once it is this large.
  /// Older versions fill the bucket before a shared embedding, if its ranks cannot divide it.
  int64_t ranks = 1;
  int64_t multiple = 1;
};

/// Whether a rank had several buckets depends on its stage, and their padding on the version.
std::vector<BucketRule> possible_rules(const PickleFields& args, int64_t elements) {
  const auto count = [&](const char* key) {
    return std::clamp<int64_t>(args.get<int64_t>(key, 1), 1, 1 << 16);
  };
  const int64_t ranks = count("data_parallel_size") * count("context_parallel_size");
  const int64_t multiple =
      std::lcm(ranks, args.get("ddp_pad_buckets_for_high_nccl_busbw", false) ? 1 << 16 : 128);
  const int64_t limit = args.has("ddp_num_buckets")
                            ? elements / count("ddp_num_buckets")
                            : args.get("ddp_bucket_size", std::max<int64_t>(40, ranks) * 1'000'000);
  return {{limit}, {limit, ranks, multiple}, {}, {kMaxElements, ranks, multiple}};
}

std::vector<int64_t> bucket_sizes(std::span<const FlatParameter> parameters,
                                  const BucketRule& rule) {
  std::vector<int64_t> sizes;
  int64_t filled = 0;
  for (const FlatParameter& parameter : parameters | std::views::reverse) {
    filled = round_up(filled, kParameterAlignment);
    if (parameter.shared && filled > 0) {
      sizes.push_back(filled % rule.ranks == 0 ? filled : round_up(filled, rule.multiple));
      filled = 0;
    }
    filled += parameter.weights.shape().count();
    if (filled >= rule.limit || parameter.shared) sizes.push_back(std::exchange(filled, 0));
  }
  if (filled > 0) sizes.push_back(filled);
  return sizes;
}

std::optional<std::vector<AdamMatrices>> split_buckets(const StateBuffer& buffer,
                                                       std::span<const int64_t> sizes,
                                                       std::span<const FlatParameter> parameters) {
  if (sizes.empty() || std::reduce(sizes.begin(), sizes.end()) != buffer.size()) return {};
  std::vector<AdamMatrices> states;
  size_t index = 0;
  int64_t before = 0;  // In the earlier buckets.
  int64_t filled = 0;
  for (const FlatParameter& parameter : parameters | std::views::reverse) {
    if (filled == sizes[index] || (parameter.shared && filled > 0)) {
      before += sizes[index];
      filled = 0;
      if (++index == sizes.size()) return {};
    }
    const Shape shape = parameter.weights.shape();
    const int64_t start = round_up(filled, kParameterAlignment);
    filled = start + shape.count();
    if (filled > sizes[index]) return {};
    const StateBucket& bucket = buffer.buckets[buffer.joined ? 0 : index];
    const int64_t place = buffer.joined ? before + start : start;
    states.push_back({bucket.mean.fold(place, shape), bucket.variance.fold(place, shape),
                      bucket.master.fold(place, shape)});
  }
  if (before + filled != buffer.size()) return {};
  std::ranges::reverse(states);
  for (size_t i = 0; i < states.size(); ++i) {
    if (!is_master_of(*states[i].master, parameters[i].weights)) return {};
  }
  return states;
}

StateBuffer read_gathered_buffer(const TorchFile& file, const PickleValue& by_dtype) {
  if (by_dtype.entries.size() != 1) fail("a buffer of its distributed optimizer has several types");
  const PickleFields tensors(*by_dtype.entries.front().second, file.root().origin());
  StateBucket all{.size = tensors.get<int64_t>("numel_unpadded")};
  for (const auto& [key, values] :
       {std::pair{"exp_avg", &all.mean}, {"exp_avg_sq", &all.variance}, {"param", &all.master}}) {
    const auto run = file.tensor(tensors[key].value(), key);
    if (!run || element_count(run->dims) != all.size) fail("its `{}` is no flat buffer", key);
    values->add(0, *run);
  }
  return {{std::move(all)}, true};
}

}  // namespace

void FlatValues::add(int64_t start, const TorchTensor& run) {
  const int64_t count = run.dims.empty() ? 1 : run.dims.back();
  if (element_count(run.dims) != count || (count > 1 && run.strides.back() != 1)) {
    fail("{} holds optimizer state that is not flat", run.file->string());
  }
  if (run.dtype != DType::f32 && run.dtype != DType::bf16 && run.dtype != DType::f16) {
    fail("{} holds optimizer state in {}", run.file->string(), name_of(run.dtype));
  }
  if (count > 0) runs_[start] = {run.file, run.offset, run.dtype, {count}, 1};
}

TiledMatrix FlatValues::fold(int64_t start, Shape shape) const {
  TiledMatrix matrix(shape);
  auto run = runs_.upper_bound(start);
  if (run != runs_.begin()) --run;
  for (; run != runs_.end() && run->first < start + shape.count(); ++run) {
    const auto& [first, values] = *run;
    const int64_t end = std::min(first + values.shape.rows - start, shape.count());
    // The rest of a row, then whole rows, then the start of a row.
    for (int64_t at = std::max<int64_t>(first - start, 0); at < end;) {
      const int64_t col = at % shape.cols;
      const int64_t cols = std::min(shape.cols - col, end - at);
      const Shape part{cols == shape.cols ? (end - at) / cols : 1, cols};
      const int64_t offset = values.offset + (start + at - first) * size_of(values.dtype);
      matrix.place(at / shape.cols, col,
                   TiledMatrix(FileMatrix{values.file, offset, values.dtype, part, cols}));
      at += part.count();
    }
  }
  return matrix;
}

int64_t StateBuffer::size() const {
  int64_t total = 0;
  for (const StateBucket& bucket : buckets) total = std::min(total + bucket.size, kMaxElements);
  return total;
}

std::vector<StateBuffer> read_gathered_buffers(const TorchFile& file,
                                               std::span<const PickleValue* const> links) {
  std::vector<StateBuffer> buffers;
  for (const PickleValue* link : links) {
    if (link->find("buckets_coalesced") == nullptr) {
      fail("its distributed optimizer has the layout of a Megatron older than 0.8");
    }
    for (const auto& [key, value] : link->entries) {
      if (key->kind != PickleValue::Kind::integer) continue;
      buffers.push_back(read_gathered_buffer(file, *value));
    }
  }
  return buffers;
}

std::optional<std::vector<AdamMatrices>> split_buffer(const StateBuffer& buffer,
                                                      std::span<const FlatParameter> parameters,
                                                      const PickleFields& args) {
  if (!buffer.joined) {
    std::vector<int64_t> sizes(buffer.buckets.size());
    std::ranges::transform(buffer.buckets, sizes.begin(), &StateBucket::size);
    return split_buckets(buffer, sizes, parameters);
  }
  int64_t elements = 0;
  for (const FlatParameter& parameter : parameters) elements += parameter.weights.shape().count();
  for (const BucketRule& rule : possible_rules(args, elements)) {
    if (auto states = split_buckets(buffer, bucket_sizes(parameters, rule), parameters)) {
      return states;
    }
  }
  return std::nullopt;
}

bool is_master_of(const TiledMatrix& master, const TiledMatrix& weights) {
  constexpr int64_t kSampled = 256;
  const auto [rows, cols] = weights.shape();
  if (rows * cols == 0) return true;
  const Shape sample{std::clamp<int64_t>(kSampled / cols, 1, rows), std::min(kSampled, cols)};
  const auto last_values = [&](const TiledMatrix& matrix) {
    std::vector<float> values(sample.count());
    matrix.read(rows - sample.rows, cols - sample.cols,
                Tensor::borrow(std::span(values)).reshape(sample));
    return values;
  };
  return std::ranges::equal(last_values(master), last_values(weights), [](float exact, float held) {
    return std::abs(exact - held) <= std::abs(exact) * 0x1p-7F + 0x1p-24F;
  });
}

}  // namespace bevatron::megatron
