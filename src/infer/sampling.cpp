#include "infer/sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "base/numbers.h"

namespace bevatron {
namespace {

// A vocabulary is passed over for every token of every sequence, so the loops take four at a time.
using FourFloats = float __attribute__((vector_size(16)));
using FourWords = int32_t __attribute__((vector_size(16)));

constexpr int64_t kWeightsPerBlock = 256;

/// Past the end it gives `filling`.
FourFloats four_at(std::span<const float> values, int64_t at, float filling) {
  FourFloats four = FourFloats{} + filling;
  if (at + 4 <= std::ssize(values)) {
    std::memcpy(&four, &values[at], sizeof(four));
    return four;
  }
  for (int i = 0; at + i < std::ssize(values); ++i) four[i] = values[at + i];
  return four;
}

float largest_of(std::span<const float> values) {
  FourFloats max = FourFloats{} + values[0];
  for (int64_t at = 0; at < std::ssize(values); at += 4) {
    const FourFloats four = four_at(values, at, values[0]);
    max = four > max ? four : max;
  }
  return std::max({max[0], max[1], max[2], max[3]});
}

/// For x <= 0, as 2^n exp(rest) with |rest| at most ln 2 / 2.
FourFloats exp_of_four(FourFloats x) {
  constexpr float kRounder = 0x1.8p23F + 127;  // Leaves n's biased exponent in the low bits.
  const FourFloats shifted = x * std::numbers::log2e_v<float> + kRounder;
  const FourFloats n = shifted - kRounder;
  const FourFloats r = x - n * 0.693359375F + n * 2.12194440e-4F;
  const FourFloats series =
      1 + r * (1 + r * (1.0F / 2 + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r / 720)))));
  const auto power = std::bit_cast<FourFloats>((std::bit_cast<FourWords>(shifted) & 0xFF) << 23);
  return x < -80 ? FourFloats{} : series * power;
}

int32_t first_id_with(std::span<const float> logits, float value) {
  return static_cast<int32_t>(std::ranges::find(logits, value) - logits.begin());
}

}  // namespace

bool all_finite(std::span<const float> logits) {
  FourWords faults{};
  for (int64_t at = 0; at < std::ssize(logits); at += 4) faults |= four_at(logits, at, 0) * 0 != 0;
  return (faults[0] | faults[1] | faults[2] | faults[3]) == 0;
}

std::span<const float> Sampler::adjusted(std::span<const float> logits, const Sampling& sampling,
                                         const IdCounts& generated) {
  const bool penalises = sampling.presence_penalty != 0 || sampling.frequency_penalty != 0;
  if (!penalises && sampling.logit_bias.empty()) return logits;
  adjusted_.assign(logits.begin(), logits.end());
  const auto add = [&](int32_t id, double term) {
    constexpr double kLargest = std::numeric_limits<float>::max();
    if (id < std::ssize(adjusted_))
      adjusted_[id] = static_cast<float>(std::clamp(adjusted_[id] + term, -kLargest, kLargest));
  };
  for (const auto& [id, bias] : sampling.logit_bias) add(id, bias);
  for (const auto& [id, count] : generated)
    add(id, -(sampling.presence_penalty + count * sampling.frequency_penalty));
  return adjusted_;
}

double Sampler::weigh(std::span<const float> logits, float max, double temperature) {
  const auto factor = static_cast<float>(std::clamp(1 / temperature, 1e-30, 1e30));
  const int64_t size = std::ssize(logits);
  weights_.resize(round_up(size, 4));
  block_sums_.clear();
  double total = 0;
  for (int64_t first = 0; first < size; first += kWeightsPerBlock) {
    FourFloats sum{};
    for (int64_t at = first; at < std::min(first + kWeightsPerBlock, size); at += 4) {
      const FourFloats weights = exp_of_four((four_at(logits, at, -INFINITY) - max) * factor);
      std::memcpy(&weights_[at], &weights, sizeof(weights));
      sum += weights;
    }
    total += block_sums_.emplace_back(double{sum[0]} + sum[1] + sum[2] + sum[3]);
  }
  return total;
}

// Few ids matter as a rule, so only those above a falling bar are sorted.
std::vector<int32_t> Sampler::likeliest(std::span<const float> logits, int64_t count,
                                        double mass) const {
  std::vector<int32_t> ids;
  for (const float bar : {0x1p-6F, 0x1p-10F, 0x1p-14F, 0x1p-20F, 0.0F}) {
    ids.clear();
    double sum = 0;
    for (int64_t first = 0; first < std::ssize(logits); first += kWeightsPerBlock) {
      if (block_sums_[first / kWeightsPerBlock] < bar) continue;
      for (int64_t id = first; id < std::min(first + kWeightsPerBlock, std::ssize(logits)); ++id) {
        if (weights_[id] < bar) continue;
        ids.push_back(static_cast<int32_t>(id));
        sum += weights_[id];
      }
    }
    if (std::ssize(ids) >= count || sum >= mass) break;
  }
  const auto before = [&](int32_t a, int32_t b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  };
  if (count < std::ssize(ids)) {
    std::ranges::nth_element(ids, ids.begin() + count, before);
    ids.resize(count);
  }
  std::ranges::sort(ids, before);
  return ids;
}

int32_t Sampler::pick(std::span<const float> logits, const Sampling& sampling, double unit,
                      const IdCounts& generated) {
  logits = adjusted(logits, sampling, generated);
  const float max = largest_of(logits);
  if (sampling.temperature == 0) return first_id_with(logits, max);
  const double total = weigh(logits, max, sampling.temperature);

  if (sampling.top_k == 0 && sampling.top_p >= 1) {
    double left = unit * total;
    size_t block = 0;
    for (; block + 1 < block_sums_.size() && left > block_sums_[block]; ++block)
      left -= block_sums_[block];
    int64_t picked = -1;
    const auto first = static_cast<int64_t>(block) * kWeightsPerBlock;
    for (int64_t id = first;
         left > 0 && id < std::min(first + kWeightsPerBlock, std::ssize(logits)); ++id) {
      if (weights_[id] > 0) picked = id;
      left -= weights_[id];
    }
    return picked >= 0 ? static_cast<int32_t>(picked) : first_id_with(logits, max);
  }

  const bool counts = sampling.top_k > 0;
  const std::vector<int32_t> ids =
      counts ? likeliest(logits, sampling.top_k, INFINITY)
             : likeliest(logits, std::ssize(logits), sampling.top_p * total);
  std::vector<double> cumulative;
  cumulative.reserve(ids.size());
  for (double sum = 0; const int32_t id : ids) cumulative.push_back(sum += weights_[id]);
  const auto first_reaching = [&](double mass) {
    return std::lower_bound(cumulative.begin(), cumulative.end() - 1, mass);
  };
  const double kept = *first_reaching(sampling.top_p * (counts ? cumulative.back() : total));
  return ids[first_reaching(unit * kept) - cumulative.begin()];
}

ScoredToken Sampler::score(std::span<const float> logits, int32_t id, int64_t alternatives) {
  const float max = largest_of(logits);
  const double log_sum = max + std::log(weigh(logits, max, 1));
  const auto logprob = [&](int32_t of) { return static_cast<float>(logits[of] - log_sum); };
  ScoredToken token{id, logprob(id), logits[id] == max && first_id_with(logits, max) == id};
  if (alternatives == 0) return token;
  for (const int32_t other : likeliest(logits, alternatives, INFINITY))
    token.alternatives.emplace_back(other, logprob(other));
  return token;
}

}  // namespace bevatron
