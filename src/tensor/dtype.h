#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

namespace bevatron {

enum class DType { f32, bf16, f16, e4m3, e5m2, f64, i32, i64, u8 };

constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::f64:
    case DType::i64: return 8;
    case DType::f32:
    case DType::i32: return 4;
    case DType::bf16:
    case DType::f16: return 2;
    default: return 1;
  }
}

constexpr std::string_view name_of(DType dtype) {
  constexpr std::string_view kNames[] = {"fp32", "bf16",  "fp16",  "e4m3", "e5m2",
                                         "fp64", "int32", "int64", "uint8"};
  return kNames[static_cast<int>(dtype)];
}

template <class T>
constexpr DType dtype_of() {
  using U = std::remove_const_t<T>;
  if constexpr (std::is_same_v<U, float>) {
    return DType::f32;
  } else if constexpr (std::is_same_v<U, double>) {
    return DType::f64;
  } else if constexpr (std::is_same_v<U, int32_t>) {
    return DType::i32;
  } else if constexpr (std::is_same_v<U, int64_t>) {
    return DType::i64;
  } else {
    static_assert(std::is_same_v<U, uint8_t>, "no DType for this C++ type");
    return DType::u8;
  }
}

}  // namespace bevatron
