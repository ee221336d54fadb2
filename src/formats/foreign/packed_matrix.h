#pragma once

#include <array>
#include <span>
#include <vector>

#include "base/files.h"
#include "tensor/tensor.h"

namespace bevatron {

/// A quantized matrix in its files. A value is its code's times the scale of its block.
struct PackedMatrix {
  struct Array {
    Path file;
    int64_t offset = 0;
    DType dtype = DType::u8;
  };

  Array codes;   ///< e4m3 or e5m2; or as u8 two of e2m1, of which the low half comes first.
  Array scales;  ///< A row for each row of blocks. As u8, a scale is 2 to the power of it less 127.
  Shape shape;
  Shape block;  ///< The last ones down and across may be cut short.
  /// Where several matrices are stacked, the rows of each. Blocks start afresh with it.
  int64_t stacked_rows = 0;

  Shape scales_shape() const;
};

/// Reads a PackedMatrix as if it were a file of its values in fp32, row after row.
class PackedReader {
 public:
  explicit PackedReader(const PackedMatrix& matrix);

  void read_at(int64_t offset, std::span<std::byte> into);

 private:
  void read_codes(int64_t first, std::span<float> values);
  std::span<const float> scales_of(int64_t row);

  const PackedMatrix& matrix_;
  File codes_;
  File scales_;
  std::array<float, 256> values_of_codes_{};
  std::vector<uint8_t> bytes_;
  Tensor stored_scales_;
  std::vector<float> row_of_scales_;
  int64_t loaded_row_ = -1;
};

}  // namespace bevatron
