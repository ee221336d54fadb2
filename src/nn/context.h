#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "autograd/tape.h"
#include "nn/adapter_spec.h"
#include "nn/fp8_scaling.h"
#include "nn/rotary.h"
#include "nn/tensor_parallel.h"
#include "params/param_store.h"

namespace bevatron {

class ContextSplit;
class LoadLedger;

/// Where a rank stands among those that hold the experts.
struct ExpertPlace {
  Communicator* ranks = nullptr;  ///< These two are null where layers are built but never run.
  LoadLedger* ledger = nullptr;
  ExpertGrid grid;
  double assumed_imbalance = 1;  ///< See ExecutionConfig.

  int rank() const { return ranks != nullptr ? ranks->rank() : 0; }
};

/// What the layers of one rank share. It outlives them.
struct LayerContext {
  Backend& backend;
  ParamStore& params;
  TensorParallel tp;
  Fp8Scaling* fp8 = nullptr;  ///< Null unless products take 8-bit operands.
  RandomKey dropout_key;
  bool keep_cheap_values = false;  ///< See ExecutionConfig.
  ExpertPlace experts;
  const Mesh* mesh = nullptr;  ///< Null for layers whose context is never divided.
  const AdapterSpec* adapter = nullptr;
  bool adapter_on = true;  ///< False runs the base alone.

  bool holds_nf4() const { return adapter != nullptr && adapter->nf4; }
  /// Null unless the products whose names start with `prefix` take 8-bit operands.
  Fp8Scaling* fp8_for(std::string_view prefix) const {
    return fp8 != nullptr && fp8->covers(prefix) ? fp8 : nullptr;
  }
};

/// Dropout at one place in a model. The place's name, not its rank, picks the random stream.
class DropoutSite {
 public:
  DropoutSite(std::string_view name, double rate) : place_(RandomKey{}.with(name)), rate_(rate) {}

  Dropout over(const LayerContext& context, const Tensor& token_keys, bool training) const {
    return {training ? rate_ : 0, context.dropout_key.with(place_.value), token_keys};
  }

 private:
  RandomKey place_;
  double rate_;
};

class KvCache;

/// The losses that layers add to the objective. Look-ahead has one for each depth, from the last
/// on.
enum SideLoss : int { side_microbatch, side_sequence, side_global, side_z, side_look_ahead };

/// What one microbatch's sum of each loss weighs in the step's gradient.
struct GradientScales {
  float loss = 0;
  float routing = 0;
  std::vector<float> look_ahead;  ///< By depth.
};

/// One forward pass of one microbatch. The per-token tensors cover all of its tokens, or under
/// context parallelism all of this rank's part.
struct Pass {
  Tape* tape = nullptr;
  bool training = false;       ///< Turns dropout on.
  Tensor positions;            ///< int32
  Tensor token_keys;           ///< int64
  Tensor segment_offsets;      ///< int32
  RotaryAngles rotary;         ///< Absent unless positions are rotary.
  RotaryAngles window_rotary;  ///< Absent unless the layers with a window have their own.
  Fp8Pass fp8;
  KvCache* cache = nullptr;  ///< In generation: what is kept of the tokens before these.
  /// In host memory, and of the whole microbatch. It is empty in generation, where tokens stand
  /// alone.
  std::span<const int32_t> sample_offsets;
  /// In training: fp64 sums by SideLoss, to which the ranks together add each term once.
  Tensor side_totals;
  float routing_scale = 0;              ///< As in GradientScales.
  bool repeated = false;                ///< It is a recomputation, so all has been counted.
  std::shared_ptr<ContextSplit> split;  ///< Null without context parallelism.

  /// The pass in which some of this one is computed a second time.
  Pass again(Tape& other) const {
    Pass second = *this;
    second.tape = &other;
    second.fp8.measure = false;
    second.repeated = true;
    return second;
  }
};

/// The backward pass of scale * dropout(x), which leaves `grad` as it is. With dropout, the
/// optional `bias_grad` gets the sum of the result's rows.
inline Tensor dropout_gradient(Backend& backend, const Dropout& dropout, const Tensor& grad,
                               float scale = 1, const GradientSink& bias_grad = {}) {
  if (!dropout && scale == 1) return grad;
  Tensor dropped = backend.empty_like(grad);
  backend.run(DropoutAdd{
      .x = grad, .dropout = dropout, .out = dropped, .scale = scale, .out_sum = bias_grad});
  return dropped;
}

/// `tensor` itself, or a copy in another type.
inline Tensor as_type(Backend& backend, const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  Tensor converted = backend.empty(dtype, tensor.shape());
  backend.run(Copy{tensor, converted});
  return converted;
}

/// A copy of contiguous host values on the device.
Tensor upload(Backend& backend, const auto& values) {
  return backend.upload(Tensor::borrow(std::span(values.data(), values.size())));
}

inline Tensor value_or_absent(const Param* param) {
  return param != nullptr ? param->value() : Tensor();
}

inline GradientSink gradient_or_absent(Param* param) {
  return param != nullptr ? param->gradient() : GradientSink();
}

}  // namespace bevatron
