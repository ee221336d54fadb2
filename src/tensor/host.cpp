#include "tensor/host.h"

#include <cstring>

#include "tensor/float_formats.h"

namespace bevatron {
namespace {

// Tensors mapped from files may be unaligned, hence memcpy.
template <class T>
T load(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T, class U>
void store(std::byte* address, U value) {
  const auto narrow = static_cast<T>(value);
  std::memcpy(address, &narrow, sizeof narrow);
}

inline double load_as(DType dtype, const std::byte* address) {
  switch (dtype) {
    case DType::f32: return load<float>(address);
    case DType::bf16: return bf16_to_float(load<uint16_t>(address));
    case DType::f16: return kF16.to_float(load<uint16_t>(address));
    case DType::e4m3: return kE4M3.to_float(load<uint8_t>(address));
    case DType::e5m2: return kE5M2.to_float(load<uint8_t>(address));
    case DType::f64: return load<double>(address);
    case DType::i32: return load<int32_t>(address);
    case DType::i64: return static_cast<double>(load<int64_t>(address));
    default: return load<uint8_t>(address);
  }
}

inline void store_as(DType dtype, std::byte* address, double value) {
  const auto single = static_cast<float>(value);
  switch (dtype) {
    case DType::f32: return store<float>(address, single);
    case DType::bf16: return store<uint16_t>(address, float_to_bf16(single));
    case DType::f16: return store<uint16_t>(address, kF16.from_float(single));
    case DType::e4m3: return store<uint8_t>(address, kE4M3.from_float(single));
    case DType::e5m2: return store<uint8_t>(address, kE5M2.from_float(single));
    case DType::f64: return store<double>(address, value);
    case DType::i32: return store<int32_t>(address, value);
    case DType::i64: return store<int64_t>(address, value);
    default: return store<uint8_t>(address, value);
  }
}

}  // namespace

double element(const Tensor& tensor, int64_t row, int64_t col) {
  return load_as(tensor.dtype(), tensor.address(row, col));
}

void set_element(const Tensor& tensor, int64_t row, int64_t col, double value) {
  store_as(tensor.dtype(), tensor.address(row, col), value);
}

void copy_on_host(const Tensor& from, const Tensor& to) {
  require(from.shape() == to.shape(), "copy between different shapes");
  if (from.count() == 0) return;
  const bool one_run = from.contiguous() && to.contiguous();
  const int64_t runs = one_run ? 1 : from.rows();
  const int64_t length = from.count() / runs;
  const int64_t from_size = size_of(from.dtype());
  const int64_t to_size = size_of(to.dtype());
  for (int64_t run = 0; run < runs; ++run) {
    const std::byte* source = from.address(run);
    std::byte* target = to.address(run);
    if (from.dtype() == to.dtype()) {
      std::memmove(target, source, length * to_size);
      continue;
    }
    for (int64_t i = 0; i < length; ++i) {
      store_as(to.dtype(), target + i * to_size, load_as(from.dtype(), source + i * from_size));
    }
  }
}

}  // namespace bevatron
