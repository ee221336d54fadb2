#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/heritage.h"
#include "checkpoint/json_fields.h"
#include "formats/foreign/file_matrix.h"

// The two forms of quantized weights that are read, by widening them: fp8 in blocks, and MXFP4.

namespace bevatron::hugging_face {

inline constexpr const char* kQuantizationKey = "quantization_config";

struct Quantization {
  enum class Method { none, fp8, mxfp4 };

  Method method = Method::none;
  std::optional<Shape> block;  ///< Of fp8. Without it, each matrix has one scale.
};

/// From a whole config.json. Any other method is refused.
Quantization read_quantization(const JsonField& config);

/// A quantized weight, as the tensor that an unquantized folder would hold.
struct WidenedTensor {
  std::string name;
  std::vector<int64_t> dims;
  TiledMatrix values;  ///< In the matrix_shape of `dims`.
};

/// Pairs a folder's codes with their scales, which may lie in other files.
class QuantizedTensors {
 public:
  explicit QuantizedTensors(const Quantization& quantization) : quantization_(quantization) {}

  /// Keeps the tensor if it is a part of a quantized weight, and says whether it is.
  bool take(const Path& file, const SafetensorsEntry& entry);
  /// A part whose partner is absent or does not fit it is an error.
  std::vector<WidenedTensor> widened() const;

 private:
  const CarriedTensor& scales_of(const CarriedTensor& codes, const std::string& name) const;
  WidenedTensor widened_fp8(const CarriedTensor& codes) const;
  WidenedTensor widened_mxfp4(const CarriedTensor& codes) const;

  Quantization quantization_;
  std::map<std::string, CarriedTensor> codes_;
  std::map<std::string, CarriedTensor> scales_;  ///< By the names of their codes.
};

}  // namespace bevatron::hugging_face
