#pragma once

#include <compare>
#include <cstdint>
#include <memory>

// oneDNN is large and starts an OpenMP runtime, so it lives in a plug-in that only the runs on
// Intel's bf16 units open. This is all that the two sides share.

namespace bevatron::cpu::onednn {

inline constexpr const char* kPlugin = "libbevatron_onednn.so";

inline constexpr int64_t kTileCols = 64;
/// A tile's rows and depth are multiples of this, which is two by two of AMX's registers.
inline constexpr int64_t kTileUnit = 32;

/// out [rows, kTileCols] = a b + bias + out. `a` is a contiguous [rows, depth], and `b` a
/// contiguous [depth, kTileCols], or in bf16 [depth / 2, kTileCols, 2]. The bias is fp32.
struct TileForm {
  int64_t rows = 0;
  int64_t depth = 0;
  int64_t out_stride = kTileCols;
  bool bf16_operands = false;  ///< Or else fp32, as for the next.
  bool bf16_out = false;
  bool has_bias = false;
  bool accumulates = false;

  auto operator<=>(const TileForm&) const = default;
};

/// One thread's use of a Primitive. It stays on the thread that made it.
class Multiplier {
 public:
  virtual ~Multiplier() = default;

  virtual void multiply(const void* a, const void* b, const float* bias, void* out) = 0;
};

/// Code that was generated for one form. Any number of threads may use it at once.
class Primitive {
 public:
  virtual ~Primitive() = default;

  virtual int64_t scratch_bytes() const = 0;
  virtual std::unique_ptr<Multiplier> multiplier(void* scratch) const = 0;
};

/// Failures of these three are std::exceptions.
class Library {
 public:
  virtual ~Library() = default;

  /// Null if there is no code for the form, or only oneDNN's slow reference.
  virtual std::unique_ptr<Primitive> generate(const TileForm& form) = 0;
};

/// The caller owns it.
extern "C" Library* bevatron_make_onednn_library();

}  // namespace bevatron::cpu::onednn
