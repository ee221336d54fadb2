// The matrix product's innermost loops.

// A tile of kStripeRows x kPanelVectors accumulators, the panel's row and one broadcast fill the
// registers: 32 on AVX-512 and 64-bit Arm, otherwise 16.
constexpr int kPanelVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int64_t kPanelWidth = kPanelVectors * kLanes;

template <int Rows, int Vectors>
HWY_INLINE void clear(Vec (&sums)[Rows][Vectors]) {
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) sums[r][v] = splat(0);
  }
}

template <class Terms, int Rows, int Vectors>
HWY_INLINE void accumulate(const float* a, int64_t row_stride, const float* b,
                           Vec (&sums)[Rows][Vectors]) {
  Vec panel_row[Vectors];
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) panel_row[v] = hn::Load(Floats(), b + v * kLanes);
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    const Vec factor = splat(a[r * row_stride]);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) Terms::add(factor, panel_row[v], sums[r][v]);
  }
}

/// The epilogue. `last` is the tile's last vector of columns, counted from the tile's first.
template <int Rows, int Vectors, class Lanes>
HWY_INLINE void store_tile(const Product& p, int64_t row, int64_t col, Lanes last,
                           const Vec (&sums)[Rows][Vectors]) {
  const auto load = [=](const float* from, int v) BEVATRON_LANES {
    return v < Vectors - 1 ? Whole{v * kLanes}.load(from) : last.load(from);
  };
  const Vec scale = splat(p.scale);
  const Vec addend_scale = splat(p.addend_scale);
  Vec bias[Vectors];
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) bias[v] = p.bias != nullptr ? load(p.bias + col, v) : splat(0);
  const Block addend = p.addend;
  const int64_t out_stride = p.out_stride;
  float* out = p.out + row * out_stride + col;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r, out += out_stride) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      Vec value = hn::MulAdd(sums[r][v], scale, bias[v]);
      if (addend.data != nullptr) {
        value = hn::MulAdd(load(addend.row(row + r) + col, v), addend_scale, value);
      }
      if (v < Vectors - 1) {
        Whole{v * kLanes}.store(value, out);
      } else {
        last.store(value, out);
      }
    }
  }
}

/// The same for a narrow result. Adding has made any NaN quiet.
template <class Terms, int Rows, int Vectors>
HWY_INLINE void store_narrow_tile(const Product& p, int64_t row, int64_t col,
                                  const Vec (&sums)[Rows][Vectors]) {
  const Vec scale = splat(p.scale);
  const Vec addend_scale = splat(p.addend_scale);
  const float* bias = p.bias;
  const Block addend = p.addend;
  const int64_t stride = p.narrow_stride;
  uint16_t* out = p.narrow_out + row * stride + col;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r, out += stride) {
    const auto value = [&](int v) BEVATRON_LANES {
      const Whole lanes{col + v * kLanes};
      const Vec sum = hn::MulAdd(sums[r][v], scale, bias != nullptr ? lanes.load(bias) : splat(0));
      return addend.data != nullptr ? hn::MulAdd(lanes.load(addend.row(row + r)), addend_scale, sum)
                                    : sum;
    };
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; v += 2) {
      const Vec both = Terms::narrow(value(v), value(v + 1));
      std::memcpy(out + v * kLanes, &both, sizeof both);
    }
  }
}

/// One tile. While it computes, it draws in what lies `lookahead` floats past its first row of a.
template <class Terms, int Rows, int Vectors, bool Narrows = false>
HWY_NOINLINE void multiply_tile(const Product& p, int64_t row, int64_t col, int64_t lookahead) {
  Vec sums[Rows][Vectors];
  clear(sums);
  const int64_t row_stride = p.a.row_stride;
  const int64_t depth_stride = p.a.depth_stride;
  const float* a = p.a.data + row / kStripeRows * p.a.stripe_stride;
  const float* b = p.b.data + col / kPanelWidth * p.b.panel_stride;
  const int64_t b_step = p.b.depth_stride != 0 ? p.b.depth_stride : kPanelWidth;
  const float* const b_end = b + p.depth * b_step;
  // The output's lines are asked for a row at a time, so that the requests never queue up.
  // Unrolling the loop over the depth would only make the compiler spill the sums.
  const Block sums_so_far = Narrows ? p.addend : Block{p.out, p.out_stride};
  for (int r = 0; r < Rows && b < b_end; ++r) {
#pragma GCC unroll 4
    for (int64_t at = 0; at < Vectors * kLanes; at += kLineFloats) {
      if (!Narrows || sums_so_far.data != nullptr)
        prefetch_to_l1(sums_so_far.row(row + r) + col + at);
      if (Narrows && at % (2 * kLineFloats) == 0)
        __builtin_prefetch(p.narrow_out + (row + r) * p.narrow_stride + col + at);
    }
    accumulate<Terms>(a, row_stride, b, sums);
    a += depth_stride;
    b += b_step;
  }
  for (; b < b_end; a += depth_stride, b += b_step) {
    prefetch_to_l1(a + lookahead);
    accumulate<Terms>(a, row_stride, b, sums);
  }

  constexpr int64_t kLast = (Vectors - 1) * kLanes;
  if constexpr (Narrows) {
    store_narrow_tile<Terms>(p, row, col, sums);
  } else if (const int64_t left = p.cols - col - kLast; left >= kLanes) {
    store_tile(p, row, col, Whole{kLast}, sums);
  } else {
    store_tile(p, row, col, Tail{kLast, left}, sums);
  }
}

/// Picks the largest tile that fits what is left of the output.
template <class Terms, int Rows = kStripeRows, int Vectors = kPanelVectors>
HWY_INLINE void multiply_fitting_tile(const Product& p, int64_t row, int64_t col,
                                      int64_t lookahead) {
  if constexpr (Rows > 1 && Vectors == kPanelVectors) {
    if (p.rows - row < Rows)
      return multiply_fitting_tile<Terms, Rows - 1, Vectors>(p, row, col, lookahead);
  }
  if constexpr (Vectors > 1) {
    if (p.cols - col <= (Vectors - 1) * kLanes) {
      return multiply_fitting_tile<Terms, Rows, Vectors - 1>(p, row, col, lookahead);
    }
  }
  multiply_tile<Terms, Rows, Vectors>(p, row, col, lookahead);
}

/// A whole tile is rounded in its registers, and one at an edge by way of memory.
template <class Terms>
HWY_INLINE void multiply_narrow_tile(const Product& p, int64_t row, int64_t col,
                                     int64_t lookahead) {
  const Shape shape{std::min(p.rows - row, kStripeRows), std::min(p.cols - col, kPanelWidth)};
  if (shape.count() == kStripeRows * kPanelWidth)
    return multiply_tile<Terms, kStripeRows, kPanelVectors, true>(p, row, col, lookahead);
  float sums[kStripeRows * kPanelWidth];
  Product edge = p;
  edge.rows = shape.rows;
  edge.cols = shape.cols;
  edge.a.data += row / kStripeRows * p.a.stripe_stride;
  edge.b.data += col / kPanelWidth * p.b.panel_stride;
  edge.out = sums;
  edge.out_stride = kPanelWidth;
  if (p.addend.data != nullptr) edge.addend = p.addend.from(row, col);
  if (p.bias != nullptr) edge.bias += col;
  multiply_fitting_tile<Terms>(edge, 0, 0, lookahead);
  narrow({sums, kPanelWidth}, shape, DType::bf16, p.narrow_out + row * p.narrow_stride + col,
         p.narrow_stride);
}

template <class Terms>
void multiply_tiles(const Product& p) {
  for (int64_t row = 0; row < p.rows; row += kStripeRows) {
    // Each of a stripe's first tiles fetches one row of the next stripe.
    int64_t next_row = 0;
    for (int64_t col = 0; col < p.cols; col += kPanelWidth) {
      const int64_t lookahead = p.a.stripe_stride + next_row * p.a.row_stride;
      p.narrow_out != nullptr ? multiply_narrow_tile<Terms>(p, row, col, lookahead)
                              : multiply_fitting_tile<Terms>(p, row, col, lookahead);
      next_row = std::min(next_row + 1, kStripeRows - 1);
    }
  }
}

void multiply(const Product& p) {
  with_terms(p.paired, [&](auto terms) BEVATRON_LANES { multiply_tiles<decltype(terms)>(p); });
}

void dot_pairs(Block a, Block b, Shape shape, float* out) {
  for (int64_t r = 0; r < shape.rows; ++r) {
    Vec sum = splat(0);
    for_each_vector(shape.cols, [&](auto lanes) BEVATRON_LANES {
      prefetch_to_l2(b.row(r + kRowsAhead) + lanes.at);
      sum = hn::MulAdd(lanes.load(a.row(r)), lanes.load(b.row(r)), sum);
    });
    out[r] = sum_of(sum);
  }
}

double multiply_in_registers(bool paired, int64_t steps) {
  // Enough to cover the latency of any of the instructions, if there are registers for them.
  constexpr int kChains = kStripeRows * kPanelVectors;
  Vec sums[kChains];
#pragma GCC unroll 24
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = splat(static_cast<float>(chain));
  const Vec factor = splat(1 / static_cast<float>(steps + 1));
  with_terms(paired, [&](auto terms) BEVATRON_LANES {
    for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 24
      for (Vec& sum : sums) decltype(terms)::add(factor, factor, sum);
    }
  });
  Vec total = splat(0);
#pragma GCC unroll 24
  for (const Vec& sum : sums) total = total + sum;
  // The count depends on the sums, or the compiler would drop them.
  return sum_of(total) != 0 ? (paired ? 4.0 : 2.0) * kChains * kLanes * static_cast<double>(steps)
                            : 0;
}
