#include "formats/megatron/torch_dist_tensors.h"

#include <algorithm>

#include "checkpoint/safetensors.h"
#include "formats/megatron/flat_state.h"
#include "formats/megatron/tensors.h"

namespace bevatron::megatron {
namespace {

/// Layers of one kind are stacked along a first axis, and a layer's experts along the next. The
/// array's name lacks those numbers. Any other array counts as a stack of one.
class MatrixStack {
 public:
  MatrixStack(const FoundTensors& found, std::string name, std::span<const int64_t> dims)
      : name_(std::move(name)) {
    const size_t layers_at = name_.find(kLayerPrefix);  // An image model has two stacks.
    if (layers_at != name_.npos && !split_layer_name(name_.substr(layers_at), kLayerPrefix))
      numbers_at_.push_back(layers_at + kLayerPrefix.size());
    constexpr std::string_view kStackedExperts = "mlp.experts.experts.";
    if (const size_t at = name_.find(kStackedExperts);
        at != name_.npos && !split_layer_name(name_.substr(at), kStackedExperts)) {
      name_.replace(at, kStackedExperts.size(), kExpertPrefix);
      numbers_at_.push_back(at + kExpertPrefix.size());
    }
    const auto counts = dims.first(std::min(axes(), dims.size()));
    const int64_t count = element_count(counts).value_or(kMaxElements);
    const int64_t most = axes() > 1 ? 32 * kMaxExperts : std::max(kMaxStoredLayers, kMaxExperts);
    if (counts.size() < axes() || count > most)
      fail("{}: {} is not a stack of layers or experts", found.origin, name_);
    counts_.assign(counts.begin(), counts.end());
    shape_ = weight_shape(within(dims)).value_or(matrix_shape(within(dims)));
    matrices_.assign(count, TiledMatrix(shape_));
  }

  /// How many of the array's axes count matrices.
  size_t axes() const { return numbers_at_.size(); }
  Shape shape() const { return shape_; }
  std::span<const int64_t> within(std::span<const int64_t> all) const {
    return all.subspan(axes());
  }

  /// `place` begins with its place along each of those axes.
  TiledMatrix& at(std::span<const int64_t> place) {
    int64_t index = 0;
    for (size_t axis = 0; axis < axes(); ++axis) index = index * counts_[axis] + place[axis];
    return matrices_.at(index);
  }

  void add_to(FoundTensors& found) const {
    for (int64_t index = 0; index < std::ssize(matrices_); ++index) {
      std::string name = name_;
      int64_t rest = index;
      for (size_t axis = axes(); axis-- > 0; rest /= counts_[axis])
        name.insert(numbers_at_[axis], fmt::format("{}.", rest % counts_[axis]));
      found.add(core_name(name), matrices_[index]);
    }
  }

 private:
  std::string name_;
  std::vector<size_t> numbers_at_;  ///< Where in the name the number along each axis belongs.
  std::vector<int64_t> counts_;
  Shape shape_;
  std::vector<TiledMatrix> matrices_;
};

int64_t axis_or(std::span<const int64_t> axes, size_t axis, int64_t absent) {
  return axis < axes.size() ? axes[axis] : absent;
}

/// `values` begin at `origin`, and have lost the axes before `axis`.
void place_chunk(MatrixStack& stack, const std::string& name, std::vector<int64_t> origin,
                 const TorchTensor& values, size_t axis = 0) {
  if (axis == stack.axes()) {
    const auto corner = stack.within(origin);
    return stack.at(origin).place(axis_or(corner, 0, 0), axis_or(corner, 1, 0),
                                  TiledMatrix(values.matrix(name)));
  }
  for (int64_t i = 0; i < values.dims[0]; ++i, ++origin[axis])
    place_chunk(stack, name, origin, values.at(i), axis + 1);
}

}  // namespace

void add_array(FoundTensors& found, const std::string& name,
               const DistributedCheckpoint::Array& array) {
  MatrixStack stack(found, name, array.dims);
  for (const auto& [origin, values] : array.chunks) {
    if (element_count(values.dims) > 0) place_chunk(stack, name, origin, values);
  }
  stack.add_to(found);
}

void add_flattened_array(FoundTensors& found, const std::string& name,
                         const DistributedCheckpoint::Array& array, std::span<const int64_t> dims) {
  MatrixStack stack(found, name, dims);
  const auto grid = stack.within(std::span(array.dims).first(dims.size()));
  const int64_t down = std::max<int64_t>(axis_or(grid, 0, 1), 1);
  const int64_t across = std::max<int64_t>(axis_or(grid, 1, 1), 1);
  const Shape shard{stack.shape().rows / down, stack.shape().cols / across};
  if (shard.count() != array.dims.back() ||
      !std::ranges::equal(dims.first(stack.axes()), std::span(array.dims).first(stack.axes()))) {
    fail("its shards of {} do not divide that tensor", name);
  }
  std::map<std::vector<int64_t>, FlatValues> shards;
  for (const auto& [origin, values] : array.chunks) {
    if (element_count(values.dims) == 0) continue;
    shards[{origin.begin(), origin.end() - 1}].add(origin.back(), values);
  }
  for (const auto& [index, values] : shards) {
    const auto corner = stack.within(index);
    stack.at(index).place(axis_or(corner, 0, 0) * shard.rows, axis_or(corner, 1, 0) * shard.cols,
                          values.fold(0, shard));
  }
  stack.add_to(found);
}

}  // namespace bevatron::megatron
