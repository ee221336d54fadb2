// The primitive of bf16 products: each lane of a and b holds two bf16 values, and both of their
// products are added to the lane's sum. The instructions are in assembly, since their targets are
// compiled for CPUs that lack them too.

struct PairedTerms {
#if HWY_TARGET == HWY_AVX3
  static HWY_INLINE void add(Vec a, Vec b, Vec& sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  }
#elif HWY_ARCH_ARM_A64
  static HWY_INLINE void add(Vec a, Vec b, Vec& sum) {
    asm(".arch_extension bf16\n\tbfdot %0.4s, %1.8h, %2.8h"
        : "+w"(sum.raw)
        : "w"(a.raw), "w"(b.raw));
  }
#else
  /// The bits of vdpbf16ps, so that any CPU can test what is built on it: the upper halves' product
  /// comes first, and each sum is rounded. Tasks flush subnormal numbers, as the instruction does.
  static HWY_INLINE void add(Vec a, Vec b, Vec& sum) {
    const auto upper = [](Vec pair) BEVATRON_LANES {
      return from_bits(hn::And(bits_of(pair), splat_word(0xFFFF0000)));
    };
    const auto lower = [](Vec pair)
                           BEVATRON_LANES { return from_bits(hn::ShiftLeft<16>(bits_of(pair))); };
    sum = hn::MulAdd(lower(a), lower(b), hn::MulAdd(upper(a), upper(b), sum));
  }
#endif
};
