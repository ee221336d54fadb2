#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <sstream>

#include "support/files.h"
#include "tensor/host.h"

namespace bevatron {
namespace {

void absorb(uint64_t& digest, double value) {
  const uint32_t word =
      std::isnan(value) ? 0x7FC00000 : std::bit_cast<uint32_t>(static_cast<float>(value));
  digest = (digest ^ word) * 0x100000001B3;
}

// tests/fixtures/float_formats/make.py describes the probes.
TEST(FloatFormats, EveryValueAndItsNeighboursConvertAsInPyTorch) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  std::istringstream expected(
      test::contents_of(test::source_path("tests/fixtures/float_formats/digests.txt")));
  for (const DType dtype : {DType::bf16, DType::f16, DType::e4m3, DType::e5m2}) {
    const int64_t count = int64_t{1} << (8 * size_of(dtype));
    const Tensor codes = Tensor::on_host(dtype, {count});
    for (int64_t code = 0; code < count; ++code) {
      std::memcpy(codes.address(code), &code, size_of(dtype));
    }
    const auto value = [&](int64_t code) { return element(codes, (code + count) % count); };
    const Tensor rounded = Tensor::on_host(dtype, {1});
    uint64_t widened = 0xCBF29CE484222325;
    uint64_t narrowed = widened;
    for (int64_t code = 0; code < count; ++code) {
      absorb(widened, value(code));
      const double next =
          std::isfinite(value(code + 1)) ? value(code + 1) : 2 * value(code) - value(code - 1);
      for (const double wide : {value(code), (value(code) + next) / 2}) {
        const auto center = static_cast<float>(wide);
        for (const float probe :
             {center, std::nextafter(center, kInfinity), std::nextafter(center, -kInfinity)}) {
          set_element(rounded, 0, 0, probe);
          absorb(narrowed, element(rounded, 0));
        }
      }
    }
    std::string line;
    std::getline(expected, line);
    EXPECT_EQ(fmt::format("{} {} {}", name_of(dtype), widened, narrowed), line);
  }
}

TEST(Tensor, ViewsShareElementsAndKeepTheirStride) {
  const Tensor whole = Tensor::on_host(DType::f32, {4, 6});
  for (int64_t i = 0; i < 24; ++i) whole.values<float>()[i] = static_cast<float>(i);
  const Tensor part = whole.slice_rows(1, 2).slice_cols(2, 3);
  EXPECT_FALSE(part.contiguous());
  EXPECT_EQ(element(part, 1, 2), 16);

  const Tensor narrow = Tensor::on_host(DType::bf16, part.shape());
  copy_on_host(part, narrow);
  EXPECT_EQ(element(narrow.flatten(), 3), 14);
  EXPECT_THROW(whole.slice_rows(3, 2), Error);
  EXPECT_THROW(part.flatten(), Error);
}

}  // namespace
}  // namespace bevatron
