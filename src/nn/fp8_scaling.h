#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "comm/mesh.h"
#include "tensor/piece.h"

namespace bevatron {

/// Where the scale of an 8-bit value comes from.
enum class Fp8Recipe {
  delayed,     ///< The largest magnitudes of the same operand in earlier microbatches.
  tensorwise,  ///< The largest magnitude of the operand itself.
  blockwise,   ///< That of a run of 128 values, or of a square of 128 x 128 weights.
  mxfp8,       ///< That of a run of 32 values.
};

/// For the matrices of the transformer layers.
struct Fp8Config {
  bool hybrid = true;  ///< Output gradients in e5m2 rather than e4m3.
  int margin = 0;      ///< This and the history are for delayed scaling.
  int64_t history_length = 1;
  bool history_max = false;     ///< Scale by the history's largest entry rather than its newest.
  bool weight_gradient = true;  ///< Whether that product also takes 8-bit operands.
  Fp8Recipe recipe = Fp8Recipe::delayed;
  int64_t wide_first_layers = 0;  ///< So many of the decoder's layers do without fp8.
  int64_t wide_last_layers = 0;

  bool scales_blocks() const { return recipe >= Fp8Recipe::blockwise; }
};

/// An operand of a product. An 8-bit one comes with the scale by which it was multiplied.
struct Operand {
  Tensor values;
  Tensor scale;
  /// For sums down the columns, since a GPU's 8-bit units sum only along rows. It is optional, and
  /// may come without the values.
  Tensor transposed;

  const Tensor& transposed_or_values() const { return transposed ? transposed : values; }
};

/// The input scales that a microbatch started with. Its backward pass and its recomputation use
/// them again, by when later microbatches have moved the current ones.
struct Fp8Pass {
  Tensor input_scales;
  bool measure = false;  ///< Whether casts count toward the next scales.
  Tensor input_scale;    ///< Of one product's input; see Fp8Scaling::for_input().
};

enum class Fp8Role { input, weight, gradient };

/// The way in which a product's sums run through an operand. So do its blocks.
enum class Summed { along_rows, down_columns };

/// Which of a product's operands the tensor-parallel ranks each hold a part of.
struct DividedOperands {
  bool input = false;
  bool weight = false;
  bool gradient = false;
};

/// The 8-bit operands of one rank's products. Delayed scaling shares magnitudes among all tensor-
/// and data-parallel ranks, and tensorwise scaling among those that share a microbatch.
class Fp8Scaling {
 public:
  /// Keeping the weights' transposes for a step takes another byte for each weight.
  Fp8Scaling(const Fp8Config& config, Backend& backend, Mesh& mesh, bool keeps_transposes)
      : config_(config), backend_(backend), mesh_(mesh), keeps_transposes_(keeps_transposes) {}

  const Fp8Config& config() const { return config_; }

  /// Products whose names start so, and that are built later, do without fp8.
  void leave_wide(std::string prefix) { wide_prefixes_.push_back(std::move(prefix)); }
  bool covers(std::string_view name) const;
  /// Returns the product's number. All are declared before allocate().
  int64_t declare(std::string name, DividedOperands divided);
  void allocate();

  /// While suspended, forward products take their operands as they are.
  void suspend(bool on) { suspended_ = on; }
  static bool casts(const Fp8Scaling* scaling) {
    return scaling != nullptr && !scaling->suspended_;
  }

  Fp8Pass begin_forward(bool training);
  /// What cast_input() needs for an input of which this rank holds `own`. Collective, as are the
  /// casts of gradients and weights.
  Fp8Pass for_input(int64_t product, const Tensor& own, Fp8Pass pass);
  Operand cast_input(int64_t product, const Tensor& x, const Fp8Pass& pass, Summed summed);
  /// For the input's gradient, and for the weight's too unless blocks are scaled.
  Operand cast_gradient(int64_t product, const Tensor& grad, bool for_weight_too);
  /// An 8-bit result is kept, and given again until forget_weights().
  Operand cast_weight(int64_t product, const Tensor& weight, const Fp8Pass& pass, Summed summed);

  /// The values of `x` in 8 bits, with a power of two as the scale of each of the recipe's blocks,
  /// or of all of `x` if it has none. They keep the type of `x`.
  void round(Fp8Role role, Summed summed, const Tensor& x, const Tensor& out) const;
  Tensor rounded(Fp8Role role, Summed summed, const Tensor& x) const;

  /// These three move the scales of what was measured since their last call, and are collective.
  /// The magnitudes of the first two travel until their scales are needed, or the step ends.
  void end_forward() { share(Fp8Role::input); }
  void end_backward() { share(Fp8Role::gradient); }
  void end_step();
  void forget_weights();

  /// For checkpoints, under delayed scaling: per product a [3, 1 + history length] tensor, with a
  /// row each for input, weight and output gradient: the scale, then the history from the newest
  /// on.
  std::vector<TensorPiece> pieces() const;

 private:
  struct Product {
    std::string name;
    DividedOperands divided;
  };
  /// fp32, with a row per product.
  struct Casts {
    Tensor amax;  ///< Negative where nothing was measured.
    Tensor scales;
    Tensor history;
    std::optional<Pending> sharing;  ///< Of `amax`, which the other two have not followed yet.
  };
  /// The forms that a cast should give.
  struct Forms {
    bool plain = true;
    bool transposed = false;
  };

  bool has_history() const { return config_.recipe == Fp8Recipe::delayed && !products_.empty(); }
  const Casts& casts_of(Fp8Role role) const { return casts_[static_cast<int>(role)]; }
  DType dtype_of(Fp8Role role) const;
  Tensor current_scale(Fp8Role role, const Tensor& own, bool divided);
  /// `amax` is optional.
  Operand cast(Fp8Role role, const Tensor& x, const Tensor& scale, Forms forms,
               const Tensor& amax = {});
  Operand cast_delayed(Fp8Role role, int64_t product, const Tensor& x, const Tensor& scales,
                       Forms forms, bool measure);
  void share(Fp8Role role);
  /// Lets the scales follow what has been shared.
  void advance(Fp8Role role);

  Fp8Config config_;
  Backend& backend_;
  Mesh& mesh_;
  bool keeps_transposes_;
  bool suspended_ = false;
  std::vector<std::string> wide_prefixes_;
  std::vector<Product> products_;
  std::array<Casts, 3> casts_;
  std::vector<Operand> cast_weights_;
};

}  // namespace bevatron
