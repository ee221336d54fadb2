// The typed kernels' way along a row: two vectors at a time, which hold as many elements as one
// vector of 16-bit values. A layout says which element goes into which lane.

constexpr int64_t kTwinLanes = 2 * kLanes;
static_assert(kColumnGroup % kTwinLanes == 0);

/// Always give it values: on Arm, GCC cannot compile its implicit constructor.
struct Twin {
  Vec a;
  Vec b;
};

HWY_INLINE Twin twin_of(float value) { return {splat(value), splat(value)}; }
HWY_INLINE Twin operator+(Twin x, Twin y) { return {x.a + y.a, x.b + y.b}; }
HWY_INLINE Twin operator-(Twin x, Twin y) { return {x.a - y.a, x.b - y.b}; }
HWY_INLINE Twin operator*(Twin x, Twin y) { return {x.a * y.a, x.b * y.b}; }
/// x y + z
HWY_INLINE Twin mul_add(Twin x, Twin y, Twin z) {
  return {hn::MulAdd(x.a, y.a, z.a), hn::MulAdd(x.b, y.b, z.b)};
}
/// z - x y
HWY_INLINE Twin mul_take(Twin x, Twin y, Twin z) {
  return {hn::NegMulAdd(x.a, y.a, z.a), hn::NegMulAdd(x.b, y.b, z.b)};
}
HWY_INLINE float sum_of(Twin x) { return sum_of(x.a + x.b); }

HWY_INLINE Twin load_twin(const float* from) {
  return {Whole{0}.load(from), Whole{kLanes}.load(from)};
}
HWY_INLINE void store_twin(Twin value, float* to) {
  Whole{0}.store(value.a, to);
  Whole{kLanes}.store(value.b, to);
}

/// How often a result lies just between two narrow values. The sum of two such values often does,
/// and must then go to the even one, or sums would drift away from zero.
enum class Ties { rare, frequent };

/// The first half of the elements, and the second.
template <class Format>
struct HalvesLayout {
  using Code = typename Format::Code;
  static constexpr bool kIsNarrow = sizeof(Code) < sizeof(float);

  static HWY_INLINE Twin load(const Code* from) {
    return {load_as(Format(), Whole{0}, from), load_as(Format(), Whole{kLanes}, from)};
  }
  template <Ties>
  static HWY_INLINE void store(Twin value, Code* to) {
    store_as(Format(), Whole{0}, value.a, to);
    store_as(Format(), Whole{kLanes}, value.b, to);
  }
  static HWY_INLINE Twin load_floats(const float* from) { return load_twin(from); }
  static HWY_INLINE void store_floats(Twin value, float* to) { store_twin(value, to); }

  /// The element in each lane of the first vector, and how much further that in the second is.
  static HWY_INLINE WordVec columns() { return hn::Iota(Words(), 0); }
  static constexpr uint32_t kSecondColumn = kLanes;

  static HWY_INLINE Twin swap_neighbours(Twin value) {
#if HWY_TARGET == HWY_SCALAR
    return {value.b, value.a};
#else
    return {hn::Reverse2(Floats(), value.a), hn::Reverse2(Floats(), value.b)};
#endif
  }
};

/// The even elements and the odd ones, which are the two halves of each word. So no value ever
/// changes its lane.
struct Bf16Layout {
  using Code = uint16_t;
  static constexpr bool kIsNarrow = true;
  static_assert(std::endian::native == std::endian::little);

  static HWY_INLINE Twin load(const Code* from) {
    const WordVec words = hn::LoadU(Words(), reinterpret_cast<const uint32_t*>(from));
    return {lower_bf16(words), upper_bf16(words)};
  }

  /// A NaN survives without a test, since its lower half is zero if it comes from a 16-bit value or
  /// from arithmetic.
  template <Ties kTies>
  static HWY_INLINE WordVec rounded(Vec value) {
    const WordVec bits = bits_of(value);
    if constexpr (kTies == Ties::rare) return bits + splat_word(0x8000);
    return bits + bf16_rounding(bits);
  }
  template <Ties kTies>
  static HWY_INLINE void store(Twin value, Code* to) {
    const WordVec words = hn::OrAnd(hn::ShiftRight<16>(rounded<kTies>(value.a)),
                                    rounded<kTies>(value.b), splat_word(0xFFFF0000));
    hn::StoreU(words, Words(), reinterpret_cast<uint32_t*>(to));
  }

  static HWY_INLINE Twin load_floats(const float* from) {
    Twin value = twin_of(0);
    hn::LoadInterleaved2(Floats(), from, value.a, value.b);
    return value;
  }
  static HWY_INLINE void store_floats(Twin value, float* to) {
    hn::StoreInterleaved2(value.a, value.b, Floats(), to);
  }

  static HWY_INLINE WordVec columns() { return hn::ShiftLeft<1>(hn::Iota(Words(), 0)); }
  static constexpr uint32_t kSecondColumn = 1;

  static HWY_INLINE Twin swap_neighbours(Twin value) { return {value.b, value.a}; }
};

/// A whole twin's worth of a row, from element `at` on.
template <class Layout>
struct WholeTwin {
  using Code = typename Layout::Code;

  int64_t at;

  HWY_INLINE Twin load(const Code* row) const { return Layout::load(row + at); }
  HWY_INLINE Twin load_floats(const float* row) const { return Layout::load_floats(row + at); }
  template <Ties kTies = Ties::rare>
  HWY_INLINE void store(Twin value, Code* row) const {
    Layout::template store<kTies>(value, row + at);
  }
  HWY_INLINE Twin inside_or(Twin value, float /*outside*/) const { return value; }

  /// For padded floats in the layout's own order.
  HWY_INLINE void add_to(float* sums, Twin value) const {
    store_twin(load_twin(sums + at) + value, sums + at);
  }
  /// Draws the same place of the row that lies so many bytes on into the cache.
  HWY_INLINE void prefetch(const Code* row, int64_t stride) const {
    const auto* place = reinterpret_cast<const std::byte*>(row + at) + stride;
    __builtin_prefetch(place);
    if constexpr (kTwinLanes * sizeof(Code) > 64) __builtin_prefetch(place + 64);
  }
};

/// Copies the first `count` elements of a twin. With `Pads`, the others become zeros.
template <bool Pads, class Code>
HWY_INLINE void copy_part_of_twin(const Code* from, int64_t count, Code* to) {
#if HWY_MEM_OPS_MIGHT_FAULT || HWY_TARGET == HWY_SCALAR
  if constexpr (Pads) std::memset(to, 0, kTwinLanes * sizeof(Code));
  std::memcpy(to, from, count * sizeof(Code));
#else
  const hn::Repartition<uint16_t, Floats> halves;
  constexpr int64_t kVectors = sizeof(Code) / sizeof(uint16_t);
#pragma GCC unroll 2
  for (int64_t at = 0; at < kVectors * kTwinLanes; at += kTwinLanes) {
    const auto mask = hn::FirstN(halves, std::clamp<int64_t>(kVectors * count - at, 0, kTwinLanes));
    const auto* source = reinterpret_cast<const uint16_t*>(from) + at;
    auto* target = reinterpret_cast<uint16_t*>(to) + at;
    if constexpr (Pads) {
      hn::StoreU(hn::MaskedLoad(mask, halves, source), halves, target);
    } else {
      hn::BlendedStore(hn::LoadU(halves, source), mask, halves, target);
    }
  }
#endif
}

/// The last `count` elements of a row. It touches no memory past them, and loads zeros there.
template <class Layout>
struct TailTwin : WholeTwin<Layout> {
  using Code = typename Layout::Code;

  int64_t count;

  // These two are not inlined, which saves much time in compiling and costs little in running.
  template <class T>
  static HWY_NOINLINE void copy_in(const T* from, int64_t n, T* to) {
    copy_part_of_twin<true>(from, n, to);
  }
  static HWY_NOINLINE void copy_out(const Code* from, int64_t n, Code* to) {
    copy_part_of_twin<false>(from, n, to);
  }

  HWY_INLINE Twin load(const Code* row) const {
    alignas(64) Code codes[kTwinLanes];
    copy_in(row + this->at, count, codes);
    return Layout::load(codes);
  }
  HWY_INLINE Twin load_floats(const float* row) const {
    alignas(64) float values[kTwinLanes];
    copy_in(row + this->at, count, values);
    return Layout::load_floats(values);
  }
  template <Ties kTies = Ties::rare>
  HWY_INLINE void store(Twin value, Code* row) const {
    alignas(64) Code codes[kTwinLanes];
    Layout::template store<kTies>(value, codes);
    copy_out(codes, count, row + this->at);
  }
  HWY_INLINE Twin inside_or(Twin value, float outside) const {
    const WordVec end = splat_word(count);
    const WordVec first = Layout::columns();
    const WordVec second = first + splat_word(Layout::kSecondColumn);
    return {hn::IfThenElse(hn::RebindMask(Floats(), first < end), value.a, splat(outside)),
            hn::IfThenElse(hn::RebindMask(Floats(), second < end), value.b, splat(outside))};
  }
};

/// Calls body(WholeTwin) along a row of n elements, then body(TailTwin) for what is left.
template <class Layout, class Body>
HWY_INLINE void for_each_twin(int64_t n, const Body& body) {
  int64_t at = 0;
  for (; at + kTwinLanes <= n; at += kTwinLanes) body(WholeTwin<Layout>{at});
  if (HWY_UNLIKELY(at < n)) body(TailTwin<Layout>{{at}, n - at});
}

template <class Layout>
void order_columns(float* by_column, int64_t n) {
  for (int64_t at = 0; at < n; at += kTwinLanes)
    Layout::store_floats(load_twin(by_column + at), by_column + at);
}

/// 2^x is the product of the two.
struct PowerOfTwo {
  Vec whole;
  Vec fraction;
};

/// For |x| up to 126: to 2e-7, or for `Narrow` results to 3e-6.
template <bool Narrow>
HWY_INLINE PowerOfTwo power_of_two(Vec x) {
  // Adding this rounds to an integer and leaves its biased exponent in the low bits.
  const Vec rounder = splat(0x1.8p23F + 127);
  const Vec shifted = x + rounder;
  const Vec rest = x - (shifted - rounder);
  const Vec whole = from_bits(hn::ShiftLeft<23>(bits_of(shifted)));
  if constexpr (Narrow)
    return {whole,
            polynomial(rest, {1.0F, 0.693124193F, 0.240240986F, 0.0559064262F, 0.00958285322F})};
  return {whole, polynomial(rest, {1.0F, 0.693146978F, 0.240222421F, 0.0555073374F, 0.00967151281F,
                                   0.00132647272F})};
}
