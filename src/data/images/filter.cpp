#include "data/images/filter.h"

#include "base/simd_targets.h"

// Highway includes this file again for each target.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "data/images/filter.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bevatron::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

void filter_lines(const Filter& filter, const uint8_t* input, uint8_t* output, int64_t size,
                  int64_t stride) {
  const hn::ScalableTag<int32_t> words;
  const hn::Rebind<uint8_t, decltype(words)> bytes;
  const auto lanes = static_cast<int64_t>(hn::Lanes(words));
  for (const Filter::Line& line : filter.lines) {
    const int32_t* weights = &filter.weights[line.first_weight];
    const int64_t taps = line.taps;
    const uint8_t* first = input + line.first_input * stride;
    for (int64_t at = 0; at < size; at += 3 * lanes) {
      auto a = hn::Set(words, 1 << (Filter::kFractionBits - 1));
      auto b = a;
      auto c = a;
      for (int64_t tap = 0; tap < taps; ++tap) {
        const uint8_t* from = first + tap * stride + at;
        const auto weight = hn::Set(words, weights[tap]);
        a = hn::Add(a, hn::Mul(weight, hn::PromoteTo(words, hn::LoadU(bytes, from))));
        b = hn::Add(b, hn::Mul(weight, hn::PromoteTo(words, hn::LoadU(bytes, from + lanes))));
        c = hn::Add(c, hn::Mul(weight, hn::PromoteTo(words, hn::LoadU(bytes, from + 2 * lanes))));
      }
      uint8_t* to = output + at;
      constexpr int kBits = Filter::kFractionBits;
      hn::StoreU(hn::DemoteTo(bytes, hn::ShiftRight<kBits>(a)), bytes, to);
      hn::StoreU(hn::DemoteTo(bytes, hn::ShiftRight<kBits>(b)), bytes, to + lanes);
      hn::StoreU(hn::DemoteTo(bytes, hn::ShiftRight<kBits>(c)), bytes, to + 2 * lanes);
    }
    output += stride;
  }
}

}  // namespace bevatron::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bevatron {

HWY_EXPORT(filter_lines);

void apply_filter(const Filter& filter, const uint8_t* input, uint8_t* output, int64_t size,
                  int64_t stride) {
  HWY_DYNAMIC_DISPATCH(filter_lines)(filter, input, output, size, stride);
}

}  // namespace bevatron
#endif
