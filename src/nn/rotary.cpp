#include "nn/rotary.h"

#include <bit>
#include <cmath>
#include <numbers>

namespace bevatron {
namespace {

/// Waves that fit the original context many times stay, those that fit it less than once slow down
/// by the factor, and those between are blended.
double stretch(const Llama3Scaling& scaling, double frequency) {
  const double turns =
      static_cast<double>(scaling.original_positions) * frequency / (2 * std::numbers::pi);
  if (turns >= scaling.high_freq_factor) return frequency;
  if (turns <= scaling.low_freq_factor) return frequency / scaling.factor;
  return std::lerp(
      frequency / scaling.factor, frequency,
      (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor));
}

}  // namespace

RotaryTable::RotaryTable(Backend& backend, const RotaryConfig& config, int64_t head_size)
    : backend_(backend) {
  const auto channels = static_cast<int64_t>(static_cast<double>(head_size) * config.percent);
  for (int64_t pair = 0; pair < channels / 2; ++pair) {
    const double frequency =
        std::pow(config.base, -2 * static_cast<double>(pair) / static_cast<double>(channels));
    frequencies_.push_back((config.llama3 ? stretch(*config.llama3, frequency) : frequency) /
                           config.interpolation);
  }
}

Tensor RotaryTable::covering(int64_t positions) {
  if (table_ && table_.rows() >= positions) return table_;
  const int64_t pairs = std::ssize(frequencies_);
  const auto rows = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(positions)));
  const Tensor table = Tensor::on_host(DType::f32, {rows, 2 * pairs});
  for (int64_t position = 0; position < rows; ++position) {
    auto* row = table.data<float>(position);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const double angle = static_cast<double>(position) * frequencies_[pair];
      row[pair] = static_cast<float>(std::cos(angle));
      row[pairs + pair] = static_cast<float>(std::sin(angle));
    }
  }
  table_ = backend_.upload(table);
  return table_;
}

}  // namespace bevatron
