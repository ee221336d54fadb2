#include "formats/megatron/torch_dist_tensors.h"

#include "checkpoint/safetensors.h"
#include "formats/megatron/flat_state.h"
#include "formats/megatron/tensors.h"

namespace bevatron::megatron {
namespace {

/// Layers of one kind are stacked along a first axis, and their names have no number. Any other
/// array counts as a stack of one.
class LayerStack {
 public:
  LayerStack(const FoundTensors& found, const std::string& name, std::span<const int64_t> dims)
      : name_(name), layers_at_(name.find(kLayerPrefix)) {  // An image model has two stacks.
    stacked_ = layers_at_ != name.npos && !split_layer_name(name.substr(layers_at_), kLayerPrefix);
    if (stacked_ && (dims.empty() || dims[0] > kMaxStoredLayers)) {
      fail("{}: {} is not a stack of layers", found.origin, name);
    }
    const auto inner = within_layer(dims);
    shape_ = weight_shape(inner).value_or(matrix_shape(inner));
    layers_.assign(stacked_ ? dims[0] : 1, TiledMatrix(shape_));
  }

  bool stacked() const { return stacked_; }
  Shape shape() const { return shape_; }
  std::span<const int64_t> within_layer(std::span<const int64_t> axes) const {
    return axes.subspan(stacked_ ? 1 : 0);
  }
  TiledMatrix& layer(int64_t index) { return layers_.at(index); }

  void add_to(FoundTensors& found) const {
    for (size_t layer = 0; layer < layers_.size(); ++layer) {
      std::string name = name_;
      if (stacked_) name.insert(layers_at_ + kLayerPrefix.size(), fmt::format("{}.", layer));
      found.add(core_name(name), layers_[layer]);
    }
  }

 private:
  std::string name_;
  size_t layers_at_;
  bool stacked_ = false;
  Shape shape_;
  std::vector<TiledMatrix> layers_;
};

int64_t axis_or(std::span<const int64_t> axes, size_t axis, int64_t absent) {
  return axis < axes.size() ? axes[axis] : absent;
}

}  // namespace

void add_array(FoundTensors& found, const std::string& name,
               const DistributedCheckpoint::Array& array) {
  LayerStack stack(found, name, array.dims);
  for (const auto& [origin, values] : array.chunks) {
    const auto corner = stack.within_layer(origin);
    const auto place = [&](int64_t layer, const TorchTensor& part) {
      stack.layer(layer).place(axis_or(corner, 0, 0), axis_or(corner, 1, 0),
                               TiledMatrix(part.matrix(name)));
    };
    if (!stack.stacked()) place(0, values);
    for (int64_t i = 0; stack.stacked() && i < values.dims[0]; ++i) {
      place(origin[0] + i, values.at(i));
    }
  }
  stack.add_to(found);
}

void add_flattened_array(FoundTensors& found, const std::string& name,
                         const DistributedCheckpoint::Array& array, std::span<const int64_t> dims) {
  LayerStack stack(found, name, dims);
  const auto grid = stack.within_layer(std::span(array.dims).first(dims.size()));
  const int64_t down = std::max<int64_t>(axis_or(grid, 0, 1), 1);
  const int64_t across = std::max<int64_t>(axis_or(grid, 1, 1), 1);
  const Shape shard{stack.shape().rows / down, stack.shape().cols / across};
  if (shard.count() != array.dims.back() || (stack.stacked() && array.dims[0] != dims[0])) {
    fail("its shards of {} do not divide that tensor", name);
  }
  std::map<std::vector<int64_t>, FlatValues> shards;
  for (const auto& [origin, values] : array.chunks) {
    if (element_count(values.dims) == 0) continue;
    shards[{origin.begin(), origin.end() - 1}].add(origin.back(), values);
  }
  for (const auto& [index, values] : shards) {
    const auto corner = stack.within_layer(index);
    stack.layer(stack.stacked() ? index[0] : 0)
        .place(axis_or(corner, 0, 0) * shard.rows, axis_or(corner, 1, 0) * shard.cols,
               values.fold(0, shard));
  }
  stack.add_to(found);
}

}  // namespace bevatron::megatron
