// Gated DeltaNet's convolution, and what its delta rule does between products.

/// Calls body(width), with the usual width as a constant so that loops over it unroll.
template <class Body>
HWY_INLINE void with_conv_width(int64_t width, const Body& body) {
  if (width == 4) return body(std::integral_constant<int64_t, 4>());
  body(width);
}

template <class Lanes>
HWY_INLINE Vec sum_taps(Lanes lanes, const float* x, int64_t step, Block taps, int64_t width) {
  Vec sum = splat(0);
#pragma GCC unroll 4
  for (int64_t w = 0; w < width; ++w) {
    sum = hn::MulAdd(lanes.load(taps.row(w)), lanes.load(x + w * step), sum);
  }
  return sum;
}

template <class Lanes>
HWY_INLINE void add_to_taps(Lanes lanes, Vec factor, Block x, Tile taps, int64_t width) {
#pragma GCC unroll 4
  for (int64_t w = 0; w < width; ++w) {
    lanes.store(hn::MulAdd(factor, lanes.load(x.row(w)), lanes.load(taps.row(w))), taps.row(w));
  }
}

void convolve(Block x, Block taps, int64_t any_width, Shape shape, Tile out) {
  with_conv_width(any_width, [=](auto width) BEVATRON_LANES {
    for (int64_t t = 0; t < shape.rows; ++t) {
      for_each_vector(shape.cols, [=](auto lanes) BEVATRON_LANES {
        lanes.store(Silu::at(sum_taps(lanes, x.row(t), x.stride, taps, width)).value, out.row(t));
      });
    }
  });
}

void convolve_backward(Block x, Block taps, int64_t any_width, Shape shape, int64_t later,
                       Tile grads, Tile x_grad, Tile tap_grads) {
  with_conv_width(any_width, [=](auto width) BEVATRON_LANES {
    for (int64_t t = shape.rows + width - 2; t >= 0; --t) {
      for_each_vector(shape.cols, [=](auto lanes) BEVATRON_LANES {
        if (t >= shape.rows + later) return lanes.store(splat(0), grads.row(t));
        const Vec grad = lanes.load(grads.row(t)) *
                         Silu::at(sum_taps(lanes, x.row(t), x.stride, taps, width)).slope;
        lanes.store(grad, grads.row(t));
        if (t >= shape.rows) return;
        lanes.store(sum_taps(lanes, grads.row(t + width - 1), -grads.stride, taps, width),
                    x_grad.row(t));
        add_to_taps(lanes, grad, {x.row(t), x.stride}, tap_grads, width);
      });
    }
  });
}

/// Each round parts the even elements from the odd, and log2(kLanes) of them transpose a square.
HWY_INLINE void transpose_square(Block from, Tile to) {
  Vec rows[kLanes];
#pragma GCC unroll 16
  for (int64_t r = 0; r < kLanes; ++r) rows[r] = hn::LoadU(Floats(), from.row(r));
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int64_t round = 1; round < kLanes; round *= 2) {
    Vec parted[kLanes];
#pragma GCC unroll 8
    for (int64_t r = 0; r < kLanes / 2; ++r) {
      parted[r] = hn::ConcatEven(Floats(), rows[2 * r + 1], rows[2 * r]);
      parted[r + kLanes / 2] = hn::ConcatOdd(Floats(), rows[2 * r + 1], rows[2 * r]);
    }
#pragma GCC unroll 16
    for (int64_t r = 0; r < kLanes; ++r) rows[r] = parted[r];
  }
#endif
#pragma GCC unroll 16
  for (int64_t r = 0; r < kLanes; ++r) hn::StoreU(rows[r], Floats(), to.row(r));
}

void transpose(Block from, Shape shape, Tile to) {
  for (int64_t c = 0; c < shape.cols; c += kLanes) {
    for (int64_t r = 0; r < shape.rows; r += kLanes) {
      transpose_square({from.row(r) + c, from.stride}, {to.row(c) + r, to.stride});
    }
  }
}

void mix_rows(Shape shape, const float* a_factors, Block a, const float* b_factors, Block b,
              Tile out) {
  for (int64_t r = 0; r < shape.rows; ++r) {
    const Vec a_factor = splat(a_factors != nullptr ? a_factors[r] : 1);
    const Vec b_factor = splat(b_factors != nullptr ? b_factors[r] : 1);
    for_each_vector(shape.cols, [=](auto lanes) BEVATRON_LANES {
      const Vec first = a_factor * lanes.load(a.row(r));
      lanes.store(b.data != nullptr ? hn::MulAdd(b_factor, lanes.load(b.row(r)), first) : first,
                  out.row(r));
    });
  }
}

void delta_gates(float rate, DeltaGates& gates) {
  for (Whole lanes{0}; lanes.at < kDeltaChunk; lanes.at += kLanes) {
    const Vec alpha = lanes.load(gates.log_decay.data());
    const Vec softplus = hn::IfThenZeroElse(alpha < splat(0), alpha) +
                         hn::Log1p(Floats(), exp(hn::Neg(hn::Abs(alpha))));
    const Vec log_decay = splat(-rate) * softplus;
    lanes.store(sigmoid(lanes.load(gates.beta.data())), gates.beta.data());
    lanes.store(log_decay, gates.log_decay.data());
    lanes.store(exp(log_decay), gates.decay.data());
    lanes.store(splat(-rate) * sigmoid(alpha), gates.slope.data());
  }
}

// Decays are products of factors below 1, so none overflows, and none is the difference of two
// large sums.
void weigh_pairs(const DeltaGates& gates, const DeltaPairs& pairs) {
  const int64_t keys = pairs.tokens * kDeltaChunk;
  for (Whole lanes{0}; lanes.at < pairs.tokens; lanes.at += kLanes) {
    const Vec columns = hn::Iota(Floats(), 0) + splat(lanes.at);
    Vec decays = splat(0);
    for (int64_t i = 0; i < pairs.tokens; ++i) {
      const int64_t row = i * kDeltaChunk;
      decays = hn::IfThenElse(columns == splat(i), splat(1), decays * splat(gates.decay[i]));
      lanes.store(decays, pairs.decays + row);
      lanes.store(lanes.load(pairs.scores + row) * decays, pairs.weights + row);
      lanes.store(lanes.load(pairs.scores + keys + row) * decays * splat(gates.beta[i]),
                  pairs.weights + keys + row);
    }
  }
}

// Token t's decay is a factor of the pairs (i, j) with j < t <= i. Summing just those leaves
// nothing to cancel, so that the small gradient of a strong decay is as exact as any other.
void weigh_pairs_backward(const DeltaGates& gates, const DeltaPairs& pairs,
                          const float* weight_grads, float* score_grads, float* log_decay_grads) {
  const int64_t keys = pairs.tokens * kDeltaChunk;
  std::fill_n(log_decay_grads, pairs.tokens, 0.0F);
  for (Whole lanes{0}; lanes.at < pairs.tokens; lanes.at += kLanes) {
    const Vec columns = hn::Iota(Floats(), 0) + splat(lanes.at);
    Vec from_here_on = splat(0);
    for (int64_t i = pairs.tokens - 1; i >= lanes.at; --i) {
      const int64_t row = i * kDeltaChunk;
      const auto earlier = columns < splat(i);
      const Vec decays = lanes.load(pairs.decays + row);
      const Vec of_query =
          hn::IfThenZeroElse(columns > splat(i), lanes.load(weight_grads + row) * decays);
      const Vec of_key = hn::IfThenElseZero(
          earlier, lanes.load(weight_grads + keys + row) * decays * splat(-gates.beta[i]));
      lanes.store(lanes.load(score_grads + row) + of_query, score_grads + row);
      lanes.store(lanes.load(score_grads + keys + row) + of_key, score_grads + keys + row);
      from_here_on = hn::MulAdd(of_query, lanes.load(pairs.scores + row), from_here_on);
      from_here_on = hn::MulAdd(of_key, lanes.load(pairs.scores + keys + row), from_here_on);
      log_decay_grads[i] += sum_of(hn::IfThenElseZero(earlier, from_here_on));
    }
  }
}

/// Substitution on some vectors of columns: x[i] -= the sum over j < i of weights[i, j] x[j]. It
/// takes two rows at a time, which halves the loads.
template <int Vectors>
HWY_INLINE void substitute(const float* weights, int64_t i_step, int64_t j_step, int64_t rows,
                           Tile x) {
  for (int64_t i = rows % 2; i < rows; i += 2) {
    const float* upper_weights = weights + i * i_step;
    const float* lower_weights = upper_weights + i_step;
    Vec upper[Vectors];
    Vec lower[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      upper[v] = Whole{v * kLanes}.load(x.row(i));
      lower[v] = Whole{v * kLanes}.load(x.row(i + 1));
    }
    for (int64_t j = 0; j < i; ++j) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const Vec solved = Whole{v * kLanes}.load(x.row(j));
        upper[v] = hn::NegMulAdd(splat(upper_weights[j * j_step]), solved, upper[v]);
        lower[v] = hn::NegMulAdd(splat(lower_weights[j * j_step]), solved, lower[v]);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      Whole{v * kLanes}.store(upper[v], x.row(i));
      Whole{v * kLanes}.store(hn::NegMulAdd(splat(lower_weights[i * j_step]), upper[v], lower[v]),
                              x.row(i + 1));
    }
  }
}

void solve(const float* weights, bool transposed, Shape shape, Tile x) {
  int64_t i_step = kDeltaChunk;
  int64_t j_step = 1;
  if (transposed) {  // The same, from the last row up.
    weights += (shape.rows - 1) * (kDeltaChunk + 1);
    i_step = -1;
    j_step = -kDeltaChunk;
    x = {x.row(shape.rows - 1), -x.stride};
  }
  int64_t col = 0;
  for (; col + 4 * kLanes <= shape.cols; col += 4 * kLanes) {
    substitute<4>(weights, i_step, j_step, shape.rows, {x.data + col, x.stride});
  }
  for (; col < shape.cols; col += kLanes) {
    substitute<1>(weights, i_step, j_step, shape.rows, {x.data + col, x.stride});
  }
}
