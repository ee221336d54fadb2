#pragma once

#include <vector>

#include "backend/backend.h"
#include "nn/rotary_config.h"

namespace bevatron {

/// The cosines and sines of Rotation::table. They are fp32 in every precision, and are computed
/// only as far as positions have come, since models may allow millions.
class RotaryTable {
 public:
  RotaryTable(Backend& backend, const RotaryConfig& config, int64_t head_size);

  /// A table of at least that many positions.
  Tensor covering(int64_t positions);

 private:
  Backend& backend_;
  std::vector<double> frequencies_;
  Tensor table_;
};

}  // namespace bevatron
