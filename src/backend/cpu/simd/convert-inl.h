// Conversions between fp32 and the narrow formats; each equals its twin in tensor/float_formats.h.

using SignedWords = hn::RebindToSigned<Floats>;

template <class Code>
HWY_INLINE WordVec load_codes(const Code* from) {
  return hn::PromoteTo(Words(), hn::LoadU(hn::Rebind<Code, Floats>(), from));
}

template <class Code>
HWY_INLINE void store_codes(WordVec codes, Code* to) {
  const hn::Rebind<Code, Floats> tag;
  hn::StoreU(hn::DemoteTo(tag, hn::BitCast(SignedWords(), codes)), tag, to);
}

HWY_INLINE WordVec select_words(hn::Mask<Floats> mask, WordVec yes, WordVec no) {
  return hn::IfThenElse(hn::RebindMask(Words(), mask), yes, no);
}

struct F32Format {
  using Code = float;
};

struct Bf16Format {
  using Code = uint16_t;

  static HWY_INLINE Vec load(const Code* from) { return lower_bf16(load_codes(from)); }

  static HWY_INLINE void store(Vec value, Code* to) {
    const WordVec bits = bits_of(value);
    const WordVec quiet = hn::Or(bits, splat_word(0x400000));
    store_codes(
        hn::ShiftRight<16>(select_words(hn::IsNaN(value), quiet, bits + bf16_rounding(bits))), to);
  }
};

template <SmallFloat Format, class CodeType>
struct SmallFormat {
  using Code = CodeType;
  static constexpr int kDropped = 23 - Format.mantissa_bits;
  static constexpr int kSignShift = 31 - Format.exponent_bits - Format.mantissa_bits;
  static constexpr uint32_t kRebias = (127 - Format.bias()) << 23;

  static HWY_INLINE Vec load(const Code* from) {
    const WordVec bits = load_codes(from);
    const WordVec code = hn::And(bits, splat_word(Format.sign_bit() - 1));
    const WordVec anchor = splat_word(Format.subnormal_anchor());
    WordVec wide = hn::IfThenElse(code < splat_word(1U << Format.mantissa_bits),
                                  bits_of(from_bits(anchor + code) - from_bits(anchor)),
                                  hn::ShiftLeft<kDropped>(code) + splat_word(kRebias));
    const WordVec special = hn::IfThenElse(code == splat_word(Format.infinity),
                                           splat_word(0x7F800000), splat_word(0x7FC00000));
    wide = hn::IfThenElse(code > splat_word(Format.largest), special, wide);
    return from_bits(hn::Or(wide, hn::ShiftLeft<kSignShift>(hn::Xor(bits, code))));
  }

  static HWY_INLINE void store(Vec value, Code* to) {
    const WordVec magnitude = bits_of(hn::Abs(value));
    const WordVec anchor = splat_word(Format.subnormal_anchor());
    const WordVec rounded = magnitude + splat_word((1U << (kDropped - 1)) - 1 - kRebias) +
                            hn::And(hn::ShiftRight<kDropped>(magnitude), splat_word(1));
    WordVec code = hn::Min(hn::ShiftRight<kDropped>(rounded),
                           splat_word(Format.saturates ? Format.largest : Format.infinity));
    code = hn::IfThenElse(magnitude < splat_word(kRebias + (1U << 23)),
                          bits_of(from_bits(magnitude) + from_bits(anchor)) - anchor, code);
    code = select_words(hn::IsNaN(value), splat_word(Format.sign_bit() - 1), code);
    store_codes(hn::Or(code, hn::ShiftRight<kSignShift>(hn::Xor(bits_of(value), magnitude))), to);
  }
};

// Elsewhere Highway emulates fp16, with neither rounding nor infinities.
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
struct F16Format {
  using Code = hwy::float16_t;
  using Halves = hn::Rebind<Code, Floats>;

  static HWY_INLINE Vec load(const Code* from) {
    return hn::PromoteTo(Floats(), hn::LoadU(Halves(), from));
  }
  static HWY_INLINE void store(Vec value, Code* to) {
    hn::StoreU(hn::DemoteTo(Halves(), value), Halves(), to);
  }
};
#else
using F16Format = SmallFormat<kF16, uint16_t>;
#endif

template <class Body>
HWY_INLINE void with_format(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::f32: return body(F32Format());
    case DType::bf16: return body(Bf16Format());
    case DType::f16: return body(F16Format());
    case DType::e4m3: return body(SmallFormat<kE4M3, uint8_t>());
    default: return body(SmallFormat<kE5M2, uint8_t>());
  }
}

HWY_INLINE Vec load_as(F32Format, Whole lanes, const float* row) { return lanes.load(row); }
HWY_INLINE Vec load_as(F32Format, Tail lanes, const float* row) { return lanes.load(row); }
HWY_INLINE void store_as(F32Format, Whole lanes, Vec value, float* row) { lanes.store(value, row); }
HWY_INLINE void store_as(F32Format, Tail lanes, Vec value, float* row) { lanes.store(value, row); }

template <class Format>
HWY_INLINE Vec load_as(Format, Whole lanes, const typename Format::Code* row) {
  return Format::load(row + lanes.at);
}

template <class Format>
HWY_INLINE Vec load_as(Format, Tail lanes, const typename Format::Code* row) {
  typename Format::Code codes[kLanes] = {};
  std::copy_n(row + lanes.at, lanes.count, codes);
  return Format::load(codes);
}

template <class Format>
HWY_INLINE void store_as(Format, Whole lanes, Vec value, typename Format::Code* row) {
  Format::store(value, row + lanes.at);
}

template <class Format>
HWY_INLINE void store_as(Format, Tail lanes, Vec value, typename Format::Code* row) {
  typename Format::Code codes[kLanes];
  Format::store(value, codes);
  std::copy_n(codes, lanes.count, row + lanes.at);
}

// A block is short runs from many pages, which the hardware does not foresee.
constexpr int64_t kRowsAhead = 6;

/// A lone row is one of many that are taken in turn, and the next arrives while it is worked on.
HWY_INLINE int64_t elements_ahead(Shape shape, int64_t stride) {
  return shape.rows > 1 ? kRowsAhead * stride : stride;
}

void widen(DType dtype, const void* from, int64_t stride, Shape shape, Tile to) {
  const int64_t ahead = elements_ahead(shape, stride);
  with_format(dtype, [&](auto format) BEVATRON_LANES {
    const auto* row = static_cast<const typename decltype(format)::Code*>(from);
    for (int64_t r = 0; r < shape.rows; ++r, row += stride, to = to.from(1)) {
      for_each_vector(shape.cols, [=](auto lanes) BEVATRON_LANES {
        __builtin_prefetch(row + ahead + lanes.at);
        lanes.store(load_as(format, lanes, row), to.data);
      });
    }
  });
}

void narrow(Block from, Shape shape, DType dtype, void* to, int64_t stride) {
  const int64_t ahead = elements_ahead(shape, stride);
  with_format(dtype, [&](auto format) BEVATRON_LANES {
    auto* row = static_cast<typename decltype(format)::Code*>(to);
    for (int64_t r = 0; r < shape.rows; ++r, row += stride, from = from.from(1)) {
      for_each_vector(shape.cols, [=](auto lanes) BEVATRON_LANES {
        __builtin_prefetch(row + ahead + lanes.at);
        store_as(format, lanes, lanes.load(from.data), row);
      });
    }
  });
}

float quantize(const float* from, float scale, DType dtype, void* to, int64_t n) {
  Vec largest = splat(0);
  with_format(dtype, [&](auto format) BEVATRON_LANES {
    for_each_vector(n, [&](auto lanes) BEVATRON_LANES {
      const Vec value = lanes.load(from);
      largest =
          hn::Max(largest, hn::IfThenElse(hn::IsNaN(value), splat(kInfinity), hn::Abs(value)));
      store_as(format, lanes, value * splat(scale),
               static_cast<typename decltype(format)::Code*>(to));
    });
  });
  return max_of(largest);
}
