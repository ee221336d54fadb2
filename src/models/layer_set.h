#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace bevatron {

/// Some of a model's layers.
struct LayerSet {
  std::vector<int64_t> numbers;  ///< From 0, in rising order.

  static LayerSet where(int64_t layers, const auto& holds) {
    LayerSet set;
    for (int64_t layer = 0; layer < layers; ++layer) {
      if (holds(layer)) set.numbers.push_back(layer);
    }
    return set;
  }
  /// The last layer of each `period`.
  static LayerSet every(int64_t layers, int64_t period) {
    return where(layers, [&](int64_t layer) { return (layer + 1) % period == 0; });
  }

  bool empty() const { return numbers.empty(); }
  int64_t size() const { return std::ssize(numbers); }
  bool contains(int64_t layer) const { return std::ranges::binary_search(numbers, layer); }
  LayerSet others(int64_t layers) const {
    return where(layers, [&](int64_t layer) { return !contains(layer); });
  }

  bool operator==(const LayerSet&) const = default;
};

/// How one of Megatron's flags names a set of layers: as a period, or with a digit for each layer.
struct LayerSpelling {
  bool period_names_members = true;  ///< Otherwise the last layer of each period is left out.
  bool one_names_members = true;

  LayerSet of_period(int64_t layers, int64_t period) const {
    const LayerSet last = LayerSet::every(layers, period);
    return period_names_members ? last : last.others(layers);
  }
  LayerSet of_digits(const std::vector<int64_t>& digits) const {
    return LayerSet::where(std::ssize(digits), [&](int64_t layer) {
      return (digits[layer] != 0) == one_names_members;
    });
  }
  std::vector<int64_t> digits(const LayerSet& set, int64_t layers) const {
    std::vector<int64_t> all(layers);
    for (int64_t layer = 0; layer < layers; ++layer) {
      all[layer] = set.contains(layer) == one_names_members ? 1 : 0;
    }
    return all;
  }
};

}  // namespace bevatron
