#include <cmath>
#include <limits>

#include "backend/selftest/trial.h"

namespace bevatron::selftest {
namespace {

constexpr Shape kRowShapes[] = {{1, 1}, {3, 7}, {5, 64}, {130, 333}, {0, 5}};
constexpr Activation kActivations[] = {Activation::gelu_tanh, Activation::gelu_erf,
                                       Activation::squared_relu, Activation::swiglu,
                                       Activation::quick_gelu};
constexpr NormOptions kNorms[] = {
    {NormKind::layer, 1e-5, false}, {NormKind::layer, 1e-2, true}, {NormKind::rms, 1e-6, false}};

Shape transposed_if(bool transpose, Shape shape) {
  return transpose ? Shape{shape.cols, shape.rows} : shape;
}

void check_fill_and_copy(Trial& t) {
  for (const Shape shape : kRowShapes) {
    t.backend.fill(t.matrix(shape), 1.5F);
    t.backend.fill(t.dense(DType::i64, shape, 1, 9), 0);
    t.backend.fill_normal(t.matrix(shape), RandomKey{7}, 0.02, 1'000'003, 11);
    t.backend.copy(t.matrix(DType::f32, shape), t.matrix(shape));
    t.backend.copy(t.dense(t.dtype, shape, -9, 9), t.dense(DType::f32, shape, 0, 1));
  }
}

void check_dropout_add(Trial& t) {
  for (const Shape shape : kRowShapes) {
    t.backend.dropout_add({t.matrix(shape), t.vector(shape.cols), t.matrix(shape),
                           t.dropout(0.3, shape.rows), t.matrix(shape)});
    const Tensor x = t.matrix(shape);
    t.backend.dropout_add({.x = x, .dropout = t.dropout(0.9, shape.rows), .out = x});
    t.backend.dropout_add(
        {.x = t.matrix(shape), .residual = t.matrix(shape), .out = t.matrix(shape)});
  }
}

void check_activation(Trial& t) {
  for (const Activation kind : kActivations) {
    for (const Shape shape : kRowShapes) {
      const Shape input{shape.rows, shape.cols * (is_gated(kind) ? 2 : 1)};
      const Tensor x = t.matrix(input, shape.cols == 64 ? 120 : 5);
      t.backend.activation(kind, x, t.matrix(shape));
      t.backend.activation_backward(kind, x, t.matrix(shape), t.matrix(input));
    }
  }
}

struct ProductSize {
  int64_t m, n, k;
};
constexpr ProductSize kProducts[] = {{1, 1, 1},      {2, 301, 259},   {7, 19, 5},    {64, 128, 32},
                                     {101, 83, 777}, {13, 1100, 390}, {1601, 9, 17}, {530, 270, 21},
                                     {5, 3, 0},      {0, 4, 4}};

void check_matmul(Trial& t) {
  for (const auto [m, n, k] : kProducts) {
    const auto product = [&, m = m, n = n, k = k](bool transpose_a, bool transpose_b, DType out) {
      return Matmul{t.matrix(transposed_if(transpose_a, {m, k})),
                    t.matrix(transposed_if(transpose_b, {k, n})), t.matrix(out, {m, n}),
                    transpose_a, transpose_b};
    };
    Matmul forward = product(false, true, t.dtype);
    forward.bias = t.vector(n);
    forward.addend = t.matrix({m, n});
    t.backend.matmul(forward);
    t.backend.matmul(product(false, false, t.dtype));
    Matmul weight_gradient = product(true, false, DType::f32);
    weight_gradient.addend = weight_gradient.out;
    t.backend.matmul(weight_gradient);
    t.backend.matmul(product(true, true, t.dtype));
  }
}

void check_sum_rows(Trial& t) {
  for (const Shape shape : kRowShapes) {
    for (const bool accumulate : {false, true}) {
      t.backend.sum_rows(t.matrix(shape), {t.dense(DType::f32, {shape.cols}, -1, 1), accumulate});
    }
  }
}

void check_norm(Trial& t) {
  for (const NormOptions& options : kNorms) {
    for (const Shape shape : kRowShapes) {
      const bool layer = options.kind == NormKind::layer;
      const auto sink = [&] {
        return GradientSink{t.dense(DType::f32, {shape.cols}, -1, 1), layer};
      };
      const Tensor x = t.dense(t.dtype, shape, 1, 5);
      const Tensor gain = t.vector(shape.cols);
      t.backend.norm(options, x, gain, layer ? t.vector(shape.cols) : Tensor(), t.matrix(shape));
      t.backend.norm_backward({options, x, gain, t.matrix(shape),
                               layer ? t.matrix(shape) : Tensor(), t.matrix(shape), sink(),
                               layer ? sink() : GradientSink()});
    }
  }
}

void check_channel_scale(Trial& t) {
  for (const Shape shape : kRowShapes) {
    const Tensor x = t.matrix(shape);
    const Tensor gain = t.vector(shape.cols);
    const Tensor grad = t.matrix(shape);
    const auto sink = [&](bool accumulate) {
      return GradientSink{t.dense(DType::f32, {shape.cols}, -1, 1), accumulate};
    };
    t.backend.scale_channels({x, gain, {}, t.matrix(shape), t.matrix(shape)});
    t.backend.scale_channels_backward({x, gain, {}, grad, {}, t.matrix(shape), sink(true)});
    t.backend.scale_channels_backward({x, gain, {}, grad, {}, t.matrix(shape), {}});

    const Tensor sums = t.dense(DType::f32, {shape.rows, 2}, 0, 1);
    const RowNorm norm{sums.slice_cols(0, 1), 2 * shape.cols, 1e-2};
    t.backend.dot_rows(x, x, {}, norm.squares);
    t.backend.dot_rows(x, grad, gain, sums.slice_cols(1, 1));
    t.backend.scale_channels({x, gain, norm, {}, t.matrix(shape)});
    t.backend.scale_channels_backward(
        {x, gain, norm, grad, sums.slice_cols(1, 1), grad, sink(false)});
  }
}

void check_rotate(Trial& t) {
  constexpr int64_t kTokens = 101;
  for (const int64_t pairs : {1, 9, 32, 40}) {
    for (const int variant : {0, 1, 2, 3}) {
      t.backend.rotate({t.matrix({kTokens, 240}), t.dense(DType::i32, {kTokens}, 0, 50),
                        t.dense(DType::f32, {50, 2 * pairs}, -1, 1), 80, variant / 2 == 1,
                        variant % 2 == 1});
    }
  }
}

struct AttentionSize {
  int64_t heads, groups, head_size;
  std::vector<double> query_offsets, key_offsets;
  bool causal;
  double dropout;
};

void check_attention(Trial& t) {
  const AttentionSize sizes[] = {
      {2, 2, 64, {0, 64, 65, 100}, {0, 64, 65, 100}, true, 0},
      {6, 2, 5, {0, 7, 40}, {0, 7, 40}, true, 0.2},
      {1, 1, 3, {0, 1031}, {0, 1031}, true, 0.1},
      {2, 1, 80, {0, 1, 14}, {0, 530, 560}, true, 0},
      {2, 2, 18, {0, 3, 3, 113}, {0, 270, 275, 284}, false, 0.5},
  };
  for (const AttentionSize& size : sizes) {
    const Shape queries{std::lround(size.query_offsets.back()), size.heads * size.head_size};
    const Shape keys{std::lround(size.key_offsets.back()), size.groups * size.head_size};
    const Attention op{.query = t.matrix(queries, 3),
                       .key = t.matrix(keys, 3),
                       .value = t.matrix(keys),
                       .query_offsets = t.list(DType::i32, size.query_offsets),
                       .key_offsets = t.list(DType::i32, size.key_offsets),
                       .head_size = size.head_size,
                       .causal = size.causal,
                       .dropout = t.dropout(size.dropout, queries.rows),
                       .first_head = 3,
                       .out = t.matrix(queries),
                       .log_sum = t.dense(DType::f32, {size.heads, queries.rows}, 0, 1)};
    t.backend.attention(op);
    t.backend.attention_backward(
        op, {t.matrix(queries), t.matrix(queries), t.matrix(keys), t.matrix(keys)});
  }
}

void check_lookup(Trial& t) {
  for (const Shape shape : kRowShapes) {
    const Tensor ids = t.dense(DType::i32, {shape.rows}, 0, 30);
    t.backend.gather_rows({t.matrix({17, shape.cols}), ids, 5}, t.matrix(shape));
    t.backend.scatter_add_rows(t.matrix(shape), {t.matrix(DType::f32, {17, shape.cols}), ids, 5});
  }
}

void check_cross_entropy(Trial& t) {
  constexpr int64_t kTokens = 37;
  for (const bool gradient : {false, true}) {
    const Tensor labels = t.dense(DType::i32, {kTokens}, 0, 1310);
    const Tensor stats = t.dense(DType::f32, {3 * kTokens, stat_count}, 0, 1);
    const LogitShard shards[] = {{t.matrix({kTokens, 1301}, 20), labels, 0},
                                 {t.matrix({kTokens, 9}, 20), labels, 1301},
                                 {t.matrix({kTokens, 0}), labels, 1310}};
    for (int s = 0; s < 3; ++s) {
      t.backend.softmax_stats(shards[s], stats.slice_rows(s * kTokens, kTokens));
    }
    const Tensor mask = t.dense(DType::f32, {kTokens}, 0, 1);
    t.backend.fill(mask.slice_rows(3, 5), 0);
    for (const LogitShard& shard : shards) {
      t.backend.cross_entropy({shard, stats, mask, t.list(DType::f64, {2}), gradient, 40});
    }
  }
}

void check_optimizer(Trial& t) {
  for (const int64_t count : {0, 1, 23, 40'001}) {
    const auto values = [&](double low) { return t.dense(DType::f32, {count}, low, 1); };
    const Tensor grad = values(-1);
    t.backend.fill(grad.slice_rows(0, count / 3), 0);
    t.backend.sum_squares(grad, t.list(DType::f64, {1}));
    t.backend.count_zeros(grad, t.list(DType::f64, {1}));
    t.backend.adamw({values(-1), grad, values(-1), values(0.01),
                     t.dtype == DType::f32 ? Tensor() : t.vector(count), 0.5, 0.1, 0.2, 0.9, 0.95,
                     1e-2, 3});
  }
}

void check_fp8(Trial& t) {
  const auto quantized = [&](DType type, Shape shape, double scale) {
    const Tensor out = t.matrix(type, shape);
    t.backend.quantize(t.matrix(shape, 4), t.list(DType::f32, {scale}), out,
                       t.list(DType::f32, {-1}));
    return out;
  };
  t.backend.matmul({.a = quantized(DType::e5m2, {21, 403}, 2e4),  // Some values saturate.
                    .b = quantized(DType::e4m3, {70, 403}, 128),
                    .out = t.matrix({21, 70}),
                    .transpose_b = true,
                    .bias = t.vector(70),
                    .a_scale = t.list(DType::f32, {2e4}),
                    .b_scale = t.list(DType::f32, {128})});
  quantized(DType::e4m3, {9, 50}, 0.01);
  for (const bool use_largest : {false, true}) {
    t.backend.update_scales(
        {t.list(DType::f32, {-1, 0, 0.5, 9, std::numeric_limits<double>::infinity()}),
         t.dense(DType::f32, {5, 4}, 0, 2), t.dense(DType::f32, {5}, 1, 2), 448, use_largest});
  }
}

}  // namespace

std::vector<Check> all_checks() {
  return {{"fill, copy", check_fill_and_copy},
          {"dropout", check_dropout_add},
          {"activation", check_activation},
          {"matmul", check_matmul},
          {"sum of rows", check_sum_rows},
          {"norm", check_norm},
          {"channel scale", check_channel_scale},
          {"rotary", check_rotate},
          {"attention", check_attention},
          {"embedding", check_lookup},
          {"cross entropy", check_cross_entropy},
          {"optimizer", check_optimizer},
          {"fp8", check_fp8}};
}

}  // namespace bevatron::selftest
