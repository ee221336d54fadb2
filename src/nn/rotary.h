#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/backend.h"

namespace bevatron {

/// LLaMA 3's stretching of the long wavelengths.
struct Llama3Scaling {
  double factor = 8;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int64_t original_positions = 8192;

  bool operator==(const Llama3Scaling&) const = default;
};

/// Waves that fit the original context many times stay, those that fit it less than once slow down
/// by the factor, and those between are blended.
double stretched_frequency(const Llama3Scaling& scaling, double frequency);

/// Waves that fit the original context beta_fast times stay, those that fit it beta_slow times slow
/// down by the factor, and the pairs between are blended.
struct YarnScaling {
  double factor = 1;
  int64_t original_positions = 4096;
  double beta_fast = 32;
  double beta_slow = 1;
  bool whole_pairs = true;  ///< The blended range is widened to whole numbers.
  double amplitude = 1;     ///< Of the cosines and sines.

  bool operator==(const YarnScaling&) const = default;
};

/// YaRN's usual amplitude.
double yarn_amplitude(double factor, double weight = 1);

/// Each pair slows down by a factor of its own: the long one in a sample that is longer than the
/// original context, and otherwise the short one.
struct LongRopeScaling {
  std::vector<double> short_factors;
  std::vector<double> long_factors;
  int64_t original_positions = 4096;
  double amplitude = 1;

  bool operator==(const LongRopeScaling&) const = default;
};

/// LongRoPE's usual amplitude, for a context that has grown by `factor`.
double long_rope_amplitude(double factor, int64_t original_positions);

/// The base grows with the length of a sample that is longer than the original context.
struct DynamicScaling {
  double factor = 1;
  int64_t original_positions = 4096;

  bool operator==(const DynamicScaling&) const = default;
};

struct RotaryConfig {
  double base = 10000;
  double percent = 1;        ///< The share of each head's channels that turns.
  bool interleaved = false;  ///< Pair channels (2j, 2j + 1), not (j, j + half).
  double interpolation = 1;  ///< Positions are divided by this (linear scaling).
  std::optional<Llama3Scaling> llama3;
  /// Each of these three excludes every other scaling.
  std::optional<YarnScaling> yarn;
  std::optional<LongRopeScaling> long_rope;
  std::optional<DynamicScaling> dynamic;

  int64_t channels(int64_t head_size) const {
    return static_cast<int64_t>(static_cast<double>(head_size) * percent);
  }
  /// An odd channel takes the next for its partner.
  int64_t pairs(int64_t head_size) const { return (channels(head_size) + 1) / 2; }
  int scalings() const {
    return int{interpolation != 1} + int{llama3.has_value()} + int{yarn.has_value()} +
           int{long_rope.has_value()} + int{dynamic.has_value()};
  }

  bool operator==(const RotaryConfig&) const = default;
};

/// Texts of two lengths are turned alike if this is the same for both.
int64_t rotary_variant(const RotaryConfig& config, int64_t length);

/// What a Rotation takes for the tokens of one pass.
struct RotaryAngles {
  Tensor table;
  Tensor rows;  ///< int32: each token's row of the table.
};

/// The cosines and sines of Rotation::table. They are fp32 in every precision, and are computed
/// only as far as positions have come, since models may allow millions.
class RotaryTable {
 public:
  RotaryTable(Backend& backend, RotaryConfig config, int64_t head_size)
      : backend_(backend), config_(std::move(config)), head_size_(head_size) {}

  /// For samples laid end to end, as in Microbatch; `uploaded` holds `positions` on the device.
  /// Where a scaling depends on length, each sample counts up to its own highest position.
  /// Under context parallelism, `uploaded` and the result are only of the tokens in `held`.
  RotaryAngles angles(std::span<const int32_t> positions, std::span<const int32_t> sample_offsets,
                      const Tensor& uploaded, std::span<const int32_t> held = {});
  /// For tokens that each have the length of their text, as in generation.
  RotaryAngles angles_at(std::span<const int32_t> positions, std::span<const int32_t> lengths,
                         const Tensor& uploaded);
  /// A table with a row for each of at least that many positions, for samples of no special length.
  Tensor covering(int64_t positions);

 private:
  /// A row of a table. `length` is the sample's if that changes the frequencies, and otherwise 0.
  struct Place {
    int32_t position = 0;
    int32_t length = 0;

    bool operator==(const Place&) const = default;
  };

  RotaryAngles for_each_token(std::vector<Place> places);
  Tensor tabulate(std::span<const Place> places) const;

  Backend& backend_;
  RotaryConfig config_;
  int64_t head_size_;
  Tensor by_position_;
  /// The last table that had a row for each token, which passes of one shape share.
  std::vector<Place> token_places_;
  RotaryAngles by_token_;
};

}  // namespace bevatron
