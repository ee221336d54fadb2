#pragma once

#include <string_view>
#include <tuple>

#include "base/random.h"
#include "tensor/tensor.h"

// An op is a struct of operands. Unless a field says otherwise, a tensor may be fp32, bf16 or fp16
// and strided, arithmetic is in fp32, and a result is rounded once. Each op has these members:
//
//   operands()   ties every field that holds tensors
//   indices()    optional: ties the int32 uploads that a device's host reads to plan the op
//   cost()       for plans and profiles; it sees indices() in host memory
//   reference()  its definition, an element at a time in double precision, on host tensors
//   check()      optional: selftest's cases for it and for the related ops that follow it

namespace bevatron {

struct Check;

/// The least that one call of an op must do, and how a profile lists it.
struct OpCost {
  std::string_view label;
  Shape shape;
  int64_t depth = -1;          ///< A matrix product's third size.
  double bytes = 0;            ///< Each operand read or written once.
  double flops = 0;            ///< Of matrix products only.
  DType factors = DType::f32;  ///< What those products multiply.
  bool fused = false;          ///< Whether other work comes between them, which slows them.
  int64_t scratch_bytes = 0;   ///< Taken while it runs, where that is much.
};

/// The cost of reading or writing each tensor once.
template <class... Tensors>
OpCost pass_over(std::string_view label, const Tensor& first, const Tensors&... others) {
  return {.label = label,
          .shape = first.shape(),
          .bytes = static_cast<double>((first.byte_count() + ... + others.byte_count()))};
}

/// Calls `visit` with each tensor of an op, or of one of its operands.
template <class Part, class Visit>
void for_each_tensor(Part& part, const Visit& visit) {
  if constexpr (std::is_same_v<Part, Tensor>) {
    visit(part);
  } else {
    std::apply([&](auto&... inner) { (for_each_tensor(inner, visit), ...); }, part.operands());
  }
}

/// Calls `visit` with each of an op's indices(), if it has any.
template <class Op, class Visit>
void for_each_index_list(Op& op, const Visit& visit) {
  if constexpr (requires { op.indices(); }) {
    std::apply([&](auto&... lists) { (visit(lists), ...); }, op.indices());
  }
}

/// Where an op leaves the gradient of a parameter.
struct GradientSink {
  Tensor sum;               ///< fp32; absent if the gradient is not wanted.
  bool accumulate = false;  ///< Add to `sum` rather than overwrite it.

  auto operands() { return std::tie(sum); }
};

/// Element (token, i) is kept if random_bits(key.with(token_keys[token]), i) >= threshold(), and
/// then multiplied by keep_scale().
struct Dropout {
  double rate = 0;
  RandomKey key;
  Tensor token_keys;  ///< int64 [tokens]

  explicit operator bool() const { return rate > 0; }
  uint32_t threshold() const { return static_cast<uint32_t>(rate * 0x1p32); }
  float keep_scale() const { return static_cast<float>(1 / (1 - rate)); }

  auto operands() { return std::tie(token_keys); }
};

}  // namespace bevatron
