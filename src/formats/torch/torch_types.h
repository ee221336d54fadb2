#pragma once

#include <array>
#include <string_view>

#include "tensor/dtype.h"

namespace bevatron {

/// How pickles name an element type: by a class of storage or, for newer types, only by a dtype.
struct TorchType {
  DType dtype;
  std::string_view storage;
  std::string_view name;
};

inline constexpr auto kTorchTypes = std::to_array<TorchType>({
    {DType::f32, "torch.FloatStorage", "torch.float32"},
    {DType::bf16, "torch.BFloat16Storage", "torch.bfloat16"},
    {DType::f16, "torch.HalfStorage", "torch.float16"},
    {DType::f64, "torch.DoubleStorage", "torch.float64"},
    {DType::i32, "torch.IntStorage", "torch.int32"},
    {DType::i64, "torch.LongStorage", "torch.int64"},
    {DType::u8, "torch.ByteStorage", "torch.uint8"},
    {DType::u8, "torch.BoolStorage", "torch.bool"},
    {DType::e4m3, "", "torch.float8_e4m3fn"},
    {DType::e5m2, "", "torch.float8_e5m2"},
});

}  // namespace bevatron
