#include "nn/rotary.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

#include "nn/context.h"
#include "nn/context_parallel/token_deal.h"

namespace bevatron {
namespace {

/// What YaRN multiplies the frequency of `pair` by.
double yarn_share(const YarnScaling& yarn, double base, double channels, double pair) {
  const auto pair_that_fits = [&](double turns) {
    const double wavelength = static_cast<double>(yarn.original_positions) / turns;
    return channels * std::log(wavelength / (2 * std::numbers::pi)) / (2 * std::log(base));
  };
  double first = pair_that_fits(yarn.beta_fast);
  double last = pair_that_fits(yarn.beta_slow);
  first = std::max(yarn.whole_pairs ? std::floor(first) : first, 0.0);
  last = std::min(yarn.whole_pairs ? std::ceil(last) : last, channels - 1);
  if (first == last) last += 0.001;
  return std::lerp(1, 1 / yarn.factor, std::clamp((pair - first) / (last - first), 0.0, 1.0));
}

/// Samples longer than this have frequencies of their own.
std::optional<int64_t> longest_usual_sample(const RotaryConfig& config) {
  if (config.long_rope) return config.long_rope->original_positions;
  if (config.dynamic) return config.dynamic->original_positions;
  return std::nullopt;
}

/// `length` is that of such a sample, or 0.
std::vector<double> pair_frequencies(const RotaryConfig& config, int64_t head_size,
                                     int64_t length) {
  const auto channels = static_cast<double>(config.channels(head_size));
  double base = config.base;
  if (const auto& dynamic = config.dynamic; dynamic && length > 0) {
    const double growth =
        static_cast<double>(length) / static_cast<double>(dynamic->original_positions);
    base *= std::pow(1 + dynamic->factor * (growth - 1), channels / (channels - 2));
  }
  std::vector<double> frequencies(config.pairs(head_size));
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    const auto index = static_cast<double>(pair);
    double frequency = std::pow(base, -2 * index / channels);
    if (config.llama3) frequency = stretched_frequency(*config.llama3, frequency);
    if (config.yarn) frequency *= yarn_share(*config.yarn, base, channels, index);
    if (const auto& factors = config.long_rope) {
      frequency /= (length > 0 ? factors->long_factors : factors->short_factors).at(pair);
    }
    frequencies[pair] = frequency / config.interpolation;
  }
  return frequencies;
}

double amplitude_of(const RotaryConfig& config) {
  if (config.yarn) return config.yarn->amplitude;
  return config.long_rope ? config.long_rope->amplitude : 1;
}

}  // namespace

double stretched_frequency(const Llama3Scaling& scaling, double frequency) {
  const double turns =
      static_cast<double>(scaling.original_positions) * frequency / (2 * std::numbers::pi);
  if (turns >= scaling.high_freq_factor) return frequency;
  if (turns <= scaling.low_freq_factor) return frequency / scaling.factor;
  return std::lerp(
      frequency / scaling.factor, frequency,
      (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor));
}

double yarn_amplitude(double factor, double weight) {
  return factor > 1 ? 1 + 0.1 * weight * std::log(factor) : 1;
}

double long_rope_amplitude(double factor, int64_t original_positions) {
  if (factor <= 1) return 1;
  return std::sqrt(1 + std::log(factor) / std::log(static_cast<double>(original_positions)));
}

int64_t rotary_variant(const RotaryConfig& config, int64_t length) {
  if (length <= longest_usual_sample(config).value_or(length)) return 0;
  return config.long_rope ? 1 : length;
}

RotaryAngles RotaryTable::angles(std::span<const int32_t> positions,
                                 std::span<const int32_t> sample_offsets, const Tensor& uploaded,
                                 std::span<const int32_t> held) {
  const int64_t longest = std::ranges::max(positions) + 1;
  const int64_t usual = longest_usual_sample(config_).value_or(longest);
  if (longest <= usual) return {covering(longest), uploaded};

  std::vector<Place> places(positions.size());  // Those of the filling stay at 0.
  for (size_t sample = 0; sample + 1 < sample_offsets.size(); ++sample) {
    const int32_t first = sample_offsets[sample];
    const int32_t end = sample_offsets[sample + 1];
    const int32_t length = std::ranges::max(positions.subspan(first, end - first)) + 1;
    for (int32_t token = first; token < end; ++token) {
      places[token] = {positions[token], length > usual ? length : 0};
    }
  }
  if (!held.empty()) places = pick_tokens<Place>(places, held);
  return for_each_token(std::move(places));
}

RotaryAngles RotaryTable::angles_at(std::span<const int32_t> positions,
                                    std::span<const int32_t> lengths, const Tensor& uploaded) {
  const int64_t longest = std::ranges::max(lengths);
  const int64_t usual = longest_usual_sample(config_).value_or(longest);
  if (longest <= usual) return {covering(std::ranges::max(positions) + 1), uploaded};
  std::vector<Place> places(positions.size());
  for (size_t token = 0; token < places.size(); ++token)
    places[token] = {positions[token], lengths[token] > usual ? lengths[token] : 0};
  return for_each_token(std::move(places));
}

RotaryAngles RotaryTable::for_each_token(std::vector<Place> places) {
  if (places != token_places_) {
    std::vector<int32_t> rows(places.size());
    std::iota(rows.begin(), rows.end(), 0);
    by_token_ = {tabulate(places), upload(backend_, rows)};
    token_places_ = std::move(places);
  }
  return by_token_;
}

Tensor RotaryTable::covering(int64_t positions) {
  if (by_position_ && by_position_.rows() >= positions) return by_position_;
  std::vector<Place> places(std::bit_ceil(static_cast<uint64_t>(positions)));
  for (size_t row = 0; row < places.size(); ++row) places[row].position = static_cast<int32_t>(row);
  by_position_ = tabulate(places);
  return by_position_;
}

Tensor RotaryTable::tabulate(std::span<const Place> places) const {
  const int64_t pairs = config_.pairs(head_size_);
  if (!backend_.computes()) return backend_.empty(DType::f32, {std::ssize(places), 2 * pairs});
  const double amplitude = amplitude_of(config_);
  const Tensor table = Tensor::on_host(DType::f32, {std::ssize(places), 2 * pairs});
  std::vector<double> frequencies;
  for (int64_t row = 0; row < table.rows(); ++row) {
    const auto [position, length] = places[row];
    if (row == 0 || length != places[row - 1].length) {
      frequencies = pair_frequencies(config_, head_size_, length);
    }
    auto* values = table.data<float>(row);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const double angle = position * frequencies[pair];
      values[pair] = static_cast<float>(amplitude * std::cos(angle));
      values[pairs + pair] = static_cast<float>(amplitude * std::sin(angle));
    }
  }
  return backend_.upload(table);
}

}  // namespace bevatron
