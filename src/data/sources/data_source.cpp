#include "data/sources/data_source.h"

#include <numeric>

namespace bevatron {

Sample DataSource::largest_sample(int64_t length) const {
  Sample sample{.tokens = std::vector<int32_t>(length),
                .labels = std::vector<int32_t>(length),
                .positions = std::vector<int32_t>(length),
                .loss_mask = std::vector<float>(length, 1)};
  std::iota(sample.positions.begin(), sample.positions.end(), 0);
  return sample;
}

}  // namespace bevatron
