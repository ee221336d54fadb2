#pragma once

#include <type_traits>

#include "backend/deferred/device.h"

namespace bevatron::deferred {

/// Replaces each tensor among an op's arguments by the memory behind it. One that is left out here
/// faults when the op runs.
struct Operands {
  const DeferredDevice& device;

  template <class... Parts>
  void all(Parts&... parts) const {
    (reach(parts), ...);
  }

  template <class Plain>
    requires std::is_trivially_copyable_v<Plain>
  void reach(Plain& /*holds no tensor*/) const {}
  void reach(Tensor& tensor) const { tensor = device.reach(tensor); }

  void reach(GradientSink& sink) const { all(sink.sum); }
  void reach(Dropout& dropout) const { all(dropout.token_keys); }
  void reach(RowNorm& norm) const { all(norm.squares); }
  void reach(RowLookup& lookup) const { all(lookup.table, lookup.ids); }
  void reach(LogitShard& shard) const { all(shard.logits, shard.labels); }
  void reach(AttentionGrads& grads) const { all(grads.out, grads.query, grads.key, grads.value); }

  void reach(Matmul& op) const {
    all(op.a, op.b, op.out, op.bias, op.addend, op.a_scale, op.b_scale);
  }
  void reach(DropoutAdd& op) const { all(op.x, op.bias, op.residual, op.dropout, op.out); }
  void reach(NormBackward& op) const {
    all(op.x, op.gain, op.out_grad, op.addend, op.x_grad, op.gain_grad, op.bias_grad);
  }
  void reach(ChannelScale& op) const { all(op.x, op.gain, op.norm, op.addend, op.out); }
  void reach(ChannelScaleBackward& op) const {
    all(op.x, op.gain, op.norm, op.out_grad, op.dots, op.x_grad, op.gain_grad);
  }
  void reach(Rotation& op) const { all(op.x, op.positions, op.table); }
  void reach(Attention& op) const {
    all(op.query, op.key, op.value, op.query_offsets, op.key_offsets, op.dropout, op.out,
        op.log_sum);
  }
  void reach(CrossEntropy& op) const { all(op.shard, op.stats, op.mask, op.total); }
  void reach(AdamStep& op) const {
    all(op.master, op.grad, op.mean, op.variance, op.narrow, op.guard);
  }
  void reach(ScaleUpdate& op) const { all(op.amax, op.history, op.scales); }
};

}  // namespace bevatron::deferred
