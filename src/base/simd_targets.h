#pragma once

// Comes before Highway's headers, and limits it to vectors of a fixed size, of at most 16 words.
// Tiles are arrays of vectors, which sizeless types cannot form, and g++ 12 crashes on SVE's header
// after a precompiled one.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)

// Every 64-bit Arm CPU has NEON. Highway's own test would also ask for AES, which we do not use.
#if defined(__aarch64__)
#define HWY_COMPILE_ONLY_STATIC
#endif
