#pragma once

#include <vector>

#include "checkpoint/heritage.h"
#include "formats/hugging_face/quantization.h"

namespace bevatron::hugging_face {

/// The tensors that a model's folder held beside it, on their way to an export. Quantized ones
/// become bf16, since the export declares no quantization.
class CarriedExport {
 public:
  CarriedExport() : carried_({}) {}
  explicit CarriedExport(const Heritage& heritage);

  std::vector<SafetensorsEntry> entries() const;
  /// The values of that one of entries().
  void write(size_t index, SafetensorsWriter& writer) const;

 private:
  CarriedTensors carried_;
  std::vector<CarriedTensor> plain_;
  std::vector<WidenedTensor> widened_;
};

}  // namespace bevatron::hugging_face
