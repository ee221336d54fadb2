#include "formats/foreign/packed_matrix.h"

#include <algorithm>
#include <cmath>

#include "base/numbers.h"
#include "tensor/host.h"

namespace bevatron {
namespace {

/// A sign, two bits of exponent and one of fraction.
float e2m1_value(int code) {
  const int exponent = (code >> 1) & 3;
  const auto fraction = static_cast<float>(code & 1) / 2;
  const float size = exponent == 0 ? fraction : std::ldexp(1 + fraction, exponent - 1);
  return (code & 8) != 0 ? -size : size;
}

}  // namespace

Shape PackedMatrix::scales_shape() const {
  return {shape.rows / stacked_rows * ceil_div(stacked_rows, block.rows),
          ceil_div(shape.cols, block.cols)};
}

PackedReader::PackedReader(const PackedMatrix& matrix)
    : matrix_(matrix),
      codes_(File::open_for_reading(matrix.codes.file)),
      scales_(File::open_for_reading(matrix.scales.file)),
      stored_scales_(Tensor::on_host(matrix.scales.dtype, {matrix.scales_shape().cols})),
      row_of_scales_(stored_scales_.rows()) {
  const Tensor one = Tensor::on_host(matrix.codes.dtype, {1});
  for (int code = 0; code < std::ssize(values_of_codes_); ++code) {
    *one.address() = static_cast<std::byte>(code);
    values_of_codes_[code] =
        one.dtype() == DType::u8 ? e2m1_value(code) : static_cast<float>(element(one, 0));
  }
}

void PackedReader::read_at(int64_t offset, std::span<std::byte> into) {
  const std::span values(reinterpret_cast<float*>(into.data()), into.size() / sizeof(float));
  const int64_t first = offset / size_of(DType::f32);
  read_codes(first, values);
  const int64_t cols = matrix_.shape.cols;
  const int64_t width = matrix_.block.cols;
  for (int64_t done = 0; done < std::ssize(values);) {
    const int64_t col = (first + done) % cols;
    const int64_t count = std::min({width - col % width, cols - col, std::ssize(values) - done});
    const float scale = scales_of((first + done) / cols)[col / width];
    for (float& value : values.subspan(done, count)) value *= scale;
    done += count;
  }
}

void PackedReader::read_codes(int64_t first, std::span<float> values) {
  const int64_t count = std::ssize(values);
  const int halving = matrix_.codes.dtype == DType::u8 ? 1 : 0;
  const int64_t skipped = first & halving;
  bytes_.resize((skipped + count + halving) >> halving);
  codes_.read_at(matrix_.codes.offset + (first >> halving),
                 std::as_writable_bytes(std::span(bytes_)));
  if (halving == 0) {
    for (int64_t i = 0; i < count; ++i) values[i] = values_of_codes_[bytes_[i]];
    return;
  }
  for (int64_t i = skipped; i < skipped + count; ++i) {
    values[i - skipped] = values_of_codes_[bytes_[i >> 1] >> (4 * (i & 1))];
  }
}

std::span<const float> PackedReader::scales_of(int64_t row) {
  const int64_t stacked = matrix_.stacked_rows;
  const int64_t height = matrix_.block.rows;
  const int64_t wanted = row / stacked * ceil_div(stacked, height) + row % stacked / height;
  if (wanted == loaded_row_) return row_of_scales_;
  scales_.read_at(matrix_.scales.offset + wanted * stored_scales_.byte_count(),
                  stored_scales_.bytes());
  copy_on_host(stored_scales_, Tensor::borrow(std::span(row_of_scales_)));
  if (stored_scales_.dtype() == DType::u8) {
    for (float& scale : row_of_scales_) scale = std::ldexp(1.0F, static_cast<int>(scale) - 127);
  }
  loaded_row_ = wanted;
  return row_of_scales_;
}

}  // namespace bevatron
