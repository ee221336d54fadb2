#pragma once

#include <string_view>

#include "autograd/tape.h"
#include "nn/fp8_scaling.h"
#include "nn/rotary.h"
#include "nn/tensor_parallel.h"
#include "params/param_store.h"

namespace bevatron {

/// What the layers of one rank share. It outlives them.
struct LayerContext {
  Backend& backend;
  ParamStore& params;
  TensorParallel tp;
  Fp8Scaling* fp8 = nullptr;  ///< Null unless products take 8-bit operands.
  RandomKey dropout_key;
  bool keep_cheap_values = false;  ///< See ExecutionConfig.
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

/// One forward pass of one microbatch. The per-token tensors cover all of its tokens.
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
};

/// The backward pass of scale * dropout(x), which leaves `grad` as it is.
inline Tensor dropout_gradient(Backend& backend, const Dropout& dropout, const Tensor& grad,
                               float scale = 1) {
  if (!dropout && scale == 1) return grad;
  Tensor dropped = backend.empty_like(grad);
  backend.run(DropoutAdd{.x = grad, .dropout = dropout, .out = dropped, .scale = scale});
  return dropped;
}

/// A copy of contiguous host values on the device.
Tensor upload(Backend& backend, const auto& values) {
  return backend.upload(Tensor::borrow(std::span(values.data(), values.size())));
}

inline Tensor value_or_absent(const Param* param) {
  return param != nullptr ? param->value() : Tensor();
}

}  // namespace bevatron
