#pragma once

#include <array>
#include <string>
#include <vector>

#include <cstdint>
#include "backend/backend.h"
#include "comm/mesh.h"
#include "tensor/piece.h"

namespace bevatron {

/// Delayed scaling for the four matrices of each transformer layer.
struct Fp8Config {
  bool hybrid = true;  ///< Output gradients in e5m2 rather than e4m3.
  int margin = 0;
  int64_t history_length = 1;
  bool history_max = false;     ///< Scale by the history's largest entry rather than its newest.
  bool weight_gradient = true;  ///< Whether that product also takes 8-bit operands.
};

/// An operand of a product. An 8-bit one comes with the scale by which it was multiplied.
struct Operand {
  Tensor values;
  Tensor scale;
};

/// The input scales that a microbatch started with. Its backward pass and its recomputation use
/// them again, by when later microbatches have moved the current ones.
struct Fp8Pass {
  Tensor input_scales;
  bool measure = false;  ///< Whether casts count toward the next scales.
};

/// Delayed scaling for one rank's products: each cast uses a scale from the largest magnitudes that
/// the same cast met in earlier microbatches, on any tensor- or data-parallel rank.
class Fp8Scaling {
 public:
  Fp8Scaling(const Fp8Config& config, Backend& backend, Mesh& mesh)
      : config_(config), backend_(backend), mesh_(mesh) {}

  const Fp8Config& config() const { return config_; }

  /// Returns the product's number. All are declared before allocate().
  int64_t declare(std::string name);
  void allocate();

  Fp8Pass begin_forward(bool training);
  Operand cast_input(int64_t product, const Tensor& x, const Fp8Pass& pass);
  Operand cast_gradient(int64_t product, const Tensor& grad);
  /// Casts once, and gives the same result until forget_weights().
  Operand cast_weight(int64_t product, const Tensor& weight, const Fp8Pass& pass);

  /// These three move the scales of what was measured since their last call, and are collective.
  void end_forward() { advance(inputs); }
  void end_backward() { advance(gradients); }
  void end_step() { advance(weights); }
  void forget_weights();

  /// For checkpoints: per product a [3, 1 + history length] tensor, with a row each for input,
  /// weight and output gradient: the scale, then the history from the newest on.
  std::vector<TensorPiece> pieces() const;

 private:
  enum Role { inputs, weights, gradients };

  /// fp32, with a row per product.
  struct Casts {
    Tensor amax;  ///< Negative where nothing was measured.
    Tensor scales;
    Tensor history;
  };

  DType dtype_of(Role role) const;
  Operand cast(Role role, int64_t product, const Tensor& x, const Tensor& scales, bool measure);
  void advance(Role role);

  Fp8Config config_;
  Backend& backend_;
  Mesh& mesh_;
  std::vector<std::string> names_;
  std::array<Casts, 3> casts_;
  std::vector<Operand> cast_weights_;
};

}  // namespace bevatron
