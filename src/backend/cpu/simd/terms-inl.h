// The two primitives that products are made of.

struct FloatTerms {
  static HWY_INLINE void add(Vec a, Vec b, Vec& sum) { sum = hn::MulAdd(a, b, sum); }

  /// Two vectors as one of bf16 values, in order. A NaN must be a quiet one.
  static HWY_INLINE Vec narrow(Vec first, Vec second) {
    const auto rounded = [](Vec value) BEVATRON_LANES {
      const WordVec bits = bits_of(value);
      const WordVec is_nan = bits_of(hn::VecFromMask(Floats(), hn::IsNaN(value)));
      return hn::ShiftRight<16>(bits + hn::AndNot(is_nan, bf16_rounding(bits)));
    };
#if HWY_TARGET == HWY_SCALAR
    return from_bits(hn::Or(rounded(first), hn::ShiftLeft<16>(rounded(second))));
#else
    const hn::Repartition<uint16_t, Floats> halves;
    return hn::BitCast(Floats(), hn::ConcatEven(halves, hn::BitCast(halves, rounded(second)),
                                                hn::BitCast(halves, rounded(first))));
#endif
  }
};

constexpr bool kHasPairs = HWY_ARCH_ARM_A64 != 0 || (HWY_TARGET & (HWY_AVX3 | HWY_AVX2)) != 0;

/// Each lane of a and b holds two bf16 values, and both of their products are added to its sum. The
/// instructions are in assembly, since their targets are compiled for CPUs that lack them too.
struct PairedTerms : FloatTerms {
#if HWY_TARGET == HWY_AVX3
  static HWY_INLINE void add(Vec a, Vec b, Vec& sum) {
    auto raw = sum.raw;  // GCC keeps an array's element in memory if it is the operand itself.
    asm("vdpbf16ps %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
    sum.raw = raw;
  }

  static HWY_INLINE Vec narrow(Vec first, Vec second) {
    Vec both;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both.raw) : "v"(first.raw), "v"(second.raw));
    return both;
  }
#elif HWY_ARCH_ARM_A64
  static HWY_INLINE void add(Vec a, Vec b, Vec& sum) {
    auto raw = sum.raw;
    asm(".arch_extension bf16\n\tbfdot %0.4s, %1.8h, %2.8h" : "+w"(raw) : "w"(a.raw), "w"(b.raw));
    sum.raw = raw;
  }
#else
  /// The bits of vdpbf16ps, so that any CPU can test what is built on it: the upper halves' product
  /// comes first, and each sum is rounded. Tasks flush subnormal numbers, as the instruction does.
  static HWY_INLINE void add(Vec a, Vec b, Vec& sum) {
    sum = hn::MulAdd(upper_bf16(bits_of(a)), upper_bf16(bits_of(b)), sum);
    sum = hn::MulAdd(lower_bf16(bits_of(a)), lower_bf16(bits_of(b)), sum);
  }
#endif
};

template <class Body>
HWY_INLINE void with_terms(bool paired, const Body& body) {
  if constexpr (kHasPairs) {
    if (paired) return body(PairedTerms());
  }
  body(FloatTerms());
}
