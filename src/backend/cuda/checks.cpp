// The checks that only a GPU needs.

#include <cmath>

#include "backend/cuda/gpus.h"
#include "backend/selftest.h"

namespace bevatron::cuda {
namespace {

/// Rows that take a team of several warps, and columns that take several strips for each lane.
void check_long_sums(Trial& t) {
  const Shape runs{17, 2 * 4104};
  t.run(NormBackward{{},
                     t.matrix(runs),
                     t.vector(4104),
                     t.matrix(runs),
                     {},
                     t.matrix(runs),
                     {t.dense(DType::f32, {4104}, -1, 1)}});
  for (const Shape shape :
       {Shape{35, 776}, Shape{18, 4096}, Shape{19, 4104}, Shape{2, 20'003}, Shape{2500, 16}}) {
    const auto sink = [&] { return GradientSink{t.dense(DType::f32, {shape.cols}, -1, 1), true}; };
    const Tensor x = t.matrix(shape);
    const Tensor gain = t.vector(shape.cols);
    t.run(Normalize{{}, x, gain, t.vector(shape.cols), t.matrix(shape)});
    t.run(NormBackward{{},
                       x,
                       gain,
                       t.matrix(shape),
                       t.matrix(shape),
                       t.matrix(shape),
                       sink(),
                       sink(),
                       sink(),
                       t.matrix(shape),
                       t.vector(shape.cols)});
    const LogitShard logits{x, t.dense(DType::i32, {shape.rows}, 0, 16)};
    t.run(SoftmaxStats{logits, t.dense(DType::f32, {shape.rows, stat_count}, 0, 1)});
    t.run(CrossEntropy{{t.matrix(shape), logits.labels},
                       {},
                       t.dense(DType::f32, {shape.rows}, 0, 1),
                       t.list(DType::f64, {0}),
                       true});
    t.run(ChannelScale{x, t.dense(DType::f32, {shape.cols}, -1, 1), {}, x, t.matrix(shape)});
  }
}

void check_step_guard(Trial& t) {
  constexpr int64_t kCount = 77;
  const auto values = [&](double low) { return t.dense(DType::f32, {kCount}, low, 1); };
  for (const std::vector<double>& sums : {std::vector<double>{100, 2, 0, 0},
                                          {0.01, 2, 8, 6},
                                          {INFINITY, 2, 1, 1},
                                          {1, INFINITY, 1, 1}}) {
    const auto narrow = [&] { return t.dtype == DType::f32 ? Tensor() : t.vector(kCount); };
    const StepGuard guard{t.list(DType::f64, sums), 0.5, 1};
    t.run(AdamStep{values(-1), values(-1), values(-1), values(0.01), narrow(), guard, 0.1, 0.2, 0.9,
                   0.95, 1e-2, 3});
    t.run(LinearUpdate{values(-1), 0.9, values(-1), values(-1), 0.1, narrow(), guard});
  }
}

/// The three products of a linear layer. `operand` makes an input and, if it has one, its scale.
template <class MakeOperand>
void check_linear(Trial& t, int64_t tokens, Shape weight_shape, const MakeOperand& operand) {
  const Shape input_shape{tokens, weight_shape.cols};
  const Shape out_shape{tokens, weight_shape.rows};
  const auto [x, x_scale] = operand(input_shape, DType::e4m3, 64);
  const auto [weight, weight_scale] = operand(weight_shape, DType::e4m3, 256);
  const auto [grad, grad_scale] = operand(out_shape, DType::e5m2, 4096);
  const Tensor sums = t.matrix(DType::f32, weight_shape);
  t.run(Matmul{x, weight, t.matrix(out_shape), false, true, t.vector(out_shape.cols),
               t.matrix(out_shape), x_scale, weight_scale, ProductRole::forward});
  t.run(
      Matmul{grad, weight, t.matrix(input_shape), false, false, {}, {}, grad_scale, weight_scale});
  t.run(Matmul{grad, x, sums, true, false, {}, sums, grad_scale, x_scale});
}

void check_layer_products(Trial& t) {
  const auto plain = [&](Shape shape, DType, double) {
    return std::pair(t.matrix(shape), Tensor());
  };
  check_linear(t, 136, {256, 128}, plain);
  check_linear(t, 24, {1027, 64}, plain);  // A vocabulary that is cut before its last ids.
}

void check_fp8_units(Trial& t) {
  check_linear(t, 75, {96, 160}, [&](Shape shape, DType dtype, double scale) {
    std::pair operand(t.matrix(dtype, shape), t.list(DType::f32, {scale}));
    t.run(Quantize{t.matrix(shape), operand.second, operand.first, {}});
    return operand;
  });
}

struct AttentionCase {
  int64_t heads, groups, head_size;
  std::vector<double> query_offsets;
  std::vector<double> key_offsets;  ///< Empty for self-attention.
  bool causal;
  int64_t window = 0;
  std::optional<double> scale;
  bool sinks = false;
};

/// [query, key, value]. In self-attention they lie side by side, as a layer has them.
std::array<Tensor, 3> attention_inputs(Trial& t, const AttentionCase& c, double range) {
  const int64_t queries = std::lround(c.query_offsets.back());
  const int64_t width = c.heads * c.head_size;
  const int64_t key_width = c.groups * c.head_size;
  if (c.key_offsets.empty()) {
    const Tensor all = t.matrix({queries, width + 2 * key_width}, range);
    return {all.slice_cols(0, width), all.slice_cols(width, key_width),
            all.slice_cols(width + key_width, key_width)};
  }
  const Tensor both = t.matrix({std::lround(c.key_offsets.back()), 2 * key_width}, range);
  return {t.matrix({queries, width}, range), both.slice_cols(0, key_width),
          both.slice_cols(key_width, key_width)};
}

void check_attention_cases(Trial& t, std::initializer_list<AttentionCase> cases) {
  for (const AttentionCase& c : cases) {
    const auto [query, key, value] = attention_inputs(t, c, 2);
    const auto [query_grad, key_grad, value_grad] = attention_inputs(t, c, 0.01);
    const Tensor offsets = t.list(DType::i32, c.query_offsets);
    Attention op{.query = query,
                 .key = key,
                 .value = value,
                 .query_offsets = offsets,
                 .key_offsets = c.key_offsets.empty() ? offsets : t.list(DType::i32, c.key_offsets),
                 .head_size = c.head_size,
                 .causal = c.causal,
                 .out = t.dense(t.dtype, query.shape(), -0.01, 0.01),
                 .log_sum = t.dense(DType::f32, {c.heads, query.rows()}, 0, 1),
                 .window = c.window,
                 .scale = c.scale,
                 .sinks = c.sinks ? t.dense(t.dtype, {c.heads}, 0, 4) : Tensor()};
    t.run(op);
    const GradientSink sinks{c.sinks ? t.dense(DType::f32, {c.heads}, 0, 1) : Tensor()};
    t.run(
        AttentionBackward{op, {t.matrix(query.shape()), query_grad, key_grad, value_grad, sinks}});

    // cuDNN's dropout has bits of its own. So the output is left out of the comparison, and is
    // checked by the probe that every new plan must pass.
    op.dropout = t.dropout(0.1, query.rows());
    op.out = t.runner.empty_like(op.out);
    op.log_sum = t.dense(DType::f32, op.log_sum.shape(), 0, 1);
    t.run(op);
  }
}

void check_fused_attention(Trial& t) {
  check_attention_cases(t, {
                               {2, 1, 32, {0, 128, 256}, {}, true},
                               {1, 1, 48, {0, 128}, {}, false},
                               {4, 2, 16, {0, 80, 81, 211}, {}, true},
                               {2, 2, 24, {0, 30, 47}, {}, true},
                               {2, 2, 32, {0, 64, 65, 90}, {0, 40, 170, 173}, false},
                               {2, 1, 128, {0, 1}, {0, 150}, true},
                               {2, 1, 16, {0, 256}, {}, true, 5, 0.4},
                               {4, 2, 16, {0, 80, 81, 211}, {}, true, 33, {}, true},
                               {2, 1, 256, {0, 1}, {0, 150}, true, 7},
                           });
}

/// Every ragged batch ends in empty places. Here they lie before and between the others too, and
/// some have keys.
void check_empty_segments(Trial& t) {
  check_attention_cases(t, {
                               {4, 2, 16, {0, 0, 80, 80, 80, 211}, {}, true},
                               {2, 2, 32, {0, 0, 65, 65, 90}, {0, 9, 140, 170, 173}, false},
                           });
}

/// Tensor cores take the softmax's weights and their gradients in the model's type, and cuDNN also
/// rounds each head's share of a group's gradient. Composed attention comes to almost one last
/// place here, and cuDNN's roundings fall differently.
double attention_rounding(DType dtype) { return 2 * last_place(dtype); }
double attention_and_output_rounding(DType dtype) {
  return attention_rounding(dtype) + Attention::check().inner_rounding(dtype);
}

/// The 8-bit units keep about 14 bits of their running sums.
double fp8_rounding(DType /*dtype*/) { return 0x1p-9; }

}  // namespace

std::vector<Check> gpu_checks() {
  std::vector<Check> checks;
  for (const bool aligned : {false, true}) {
    for (Check check : all_checks()) {
      check.aligned = aligned;
      if (check.has_attention_weights) check.inner_rounding = attention_and_output_rounding;
      if (check.op == "paged_attention") check.inner_rounding = attention_rounding;
      checks.push_back(check);
    }
  }
  checks.insert(checks.end(), {{"long sums", check_long_sums, true},
                               {"step guard", check_step_guard, true},
                               {"linear layer", check_layer_products, true},
                               {"fp8 units", check_fp8_units, true, fp8_rounding},
                               {"fused attention", check_fused_attention, true, attention_rounding},
                               {"empty segments", check_empty_segments, true, attention_rounding}});
  return checks;
}

}  // namespace bevatron::cuda
