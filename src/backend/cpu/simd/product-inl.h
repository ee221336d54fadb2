// The matrix product's innermost loops and the packing that feeds them.

// A tile of kStripeRows x kPanelVectors accumulators, the panel's row and one broadcast fill the
// registers: 32 on AVX-512 and 64-bit Arm, otherwise 16.
constexpr int kPanelVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int64_t kPanelWidth = kPanelVectors * kLanes;
constexpr int64_t kLineFloats = 16;

struct FloatTerms {
  static HWY_INLINE void add(Vec a, Vec b, Vec& sum) { sum = hn::MulAdd(a, b, sum); }
};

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

/// One tile. While it computes, it draws in what lies `lookahead` floats past its first row of a.
template <class Terms, int Rows, int Vectors>
HWY_NOINLINE void multiply_tile(const Product& p, int64_t row, int64_t col, int64_t lookahead) {
  Vec sums[Rows][Vectors];
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) sums[r][v] = splat(0);
  }
  const int64_t row_stride = p.a.row_stride;
  const int64_t depth_stride = p.a.depth_stride;
  const float* a = p.a.data + row / kStripeRows * p.a.stripe_stride;
  const float* b = p.b.data + col / kPanelWidth * p.b.panel_stride;
  const int64_t b_step = p.b.depth_stride != 0 ? p.b.depth_stride : kPanelWidth;
  const float* const b_end = b + p.depth * b_step;
  // The output's lines are asked for a row at a time, so that the requests never queue up.
  // Unrolling the loop over the depth would only make the compiler spill the sums.
  const float* out = p.out + row * p.out_stride + col;
  for (int r = 0; r < Rows && b < b_end; ++r, out += p.out_stride) {
#pragma GCC unroll 4
    for (int64_t at = 0; at < Vectors * kLanes; at += kLineFloats) prefetch_to_l1(out + at);
    accumulate<Terms>(a, row_stride, b, sums);
    a += depth_stride;
    b += b_step;
  }
  for (; b < b_end; a += depth_stride, b += b_step) {
    prefetch_to_l1(a + lookahead);
    accumulate<Terms>(a, row_stride, b, sums);
  }

  constexpr int64_t kLast = (Vectors - 1) * kLanes;
  if (const int64_t left = p.cols - col - kLast; left >= kLanes) {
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

template <class Terms>
void multiply_tiles(const Product& p) {
  for (int64_t row = 0; row < p.rows; row += kStripeRows) {
    // Each of a stripe's first tiles fetches one row of the next stripe.
    int64_t next_row = 0;
    for (int64_t col = 0; col < p.cols; col += kPanelWidth) {
      multiply_fitting_tile<Terms>(p, row, col, p.a.stripe_stride + next_row * p.a.row_stride);
      next_row = std::min(next_row + 1, kStripeRows - 1);
    }
  }
}

void multiply(const Product& p) {
  p.paired ? multiply_tiles<PairedTerms>(p) : multiply_tiles<FloatTerms>(p);
}

// Packing reads short runs from many pages, which the hardware does not foresee.
constexpr int64_t kPackLookahead = 4;

void pack(Block from, int64_t depth, int64_t cols, Panels to, int64_t first_k) {
  for (int64_t k = 0; k < depth; ++k) {
    const float* source = from.row(k);
    const float* upcoming = from.row(k + kPackLookahead);
    float* target = to.data + (first_k + k) * kPanelWidth;
    for_each_vector(cols, [&](auto lanes) BEVATRON_LANES {
      const auto at = static_cast<uint64_t>(lanes.at);
      prefetch_to_l2(upcoming + at);
      hn::Store(lanes.load(source), Floats(),
                target + at / kPanelWidth * to.panel_stride + at % kPanelWidth);
    });
  }
}

#if HWY_TARGET != HWY_SCALAR
/// Transposes four rows into four adjacent columns of a panel; returns how far along it got.
HWY_INLINE int64_t transpose_four_rows(Block from, int64_t depth, float* to) {
  const hn::FixedTag<uint32_t, 4> words;
  const hn::FixedTag<uint64_t, 2> pairs;
  int64_t k = 0;
  for (; k + 4 <= depth; k += 4) {
    const auto load = [&](int64_t row) BEVATRON_LANES {
      return hn::BitCast(words, hn::LoadU(hn::FixedTag<float, 4>(), from.row(row) + k));
    };
    const auto store = [&](auto column, int64_t index) BEVATRON_LANES {
      const hn::FixedTag<float, 4> floats;
      hn::StoreU(hn::BitCast(floats, column), floats, to + (k + index) * kPanelWidth);
    };
    prefetch_to_l2(from.row(kPackLookahead + k / 4 % 4) + k / kLineFloats * kLineFloats);
    const auto low01 = hn::BitCast(pairs, hn::InterleaveLower(words, load(0), load(1)));
    const auto high01 = hn::BitCast(pairs, hn::InterleaveUpper(words, load(0), load(1)));
    const auto low23 = hn::BitCast(pairs, hn::InterleaveLower(words, load(2), load(3)));
    const auto high23 = hn::BitCast(pairs, hn::InterleaveUpper(words, load(2), load(3)));
    store(hn::InterleaveLower(pairs, low01, low23), 0);
    store(hn::InterleaveUpper(pairs, low01, low23), 1);
    store(hn::InterleaveLower(pairs, high01, high23), 2);
    store(hn::InterleaveUpper(pairs, high01, high23), 3);
  }
  return k;
}
#endif

void pack_transposed(Block from, int64_t cols, int64_t depth, float* panel) {
  const auto copy_column = [&](int64_t col, int64_t first_k) {
    for (int64_t k = first_k; k < depth; ++k) {
      panel[k * kPanelWidth + col] = col < cols ? from.row(col)[k] : 0;
    }
  };
  int64_t col = 0;
#if HWY_TARGET != HWY_SCALAR
  for (; col + 4 <= cols; col += 4) {
    const int64_t done = transpose_four_rows({from.row(col), from.stride}, depth, panel + col);
    for (int64_t i = 0; i < 4; ++i) copy_column(col + i, done);
  }
#endif
  for (; col < round_up(cols, kLanes); ++col) copy_column(col, 0);
}

void pack_stripes(Block from, int64_t depth, int64_t rows, float* to, int64_t stripe_stride) {
  for (int64_t k = 0; k < depth; ++k) {
    const float* source = from.row(k);
    for (int64_t at = 0; at < rows; at += kLineFloats)
      prefetch_to_l2(from.row(k + 2 * kPackLookahead) + at);
    float* target = to + k * kStripeRows;
    int64_t i = 0;
    // One move of eight floats is cheaper than two for six; the next k overwrites the surplus.
    for (; i + kStripePadding + kStripeRows <= rows; i += kStripeRows, target += stripe_stride) {
      std::memcpy(target, source + i, (kStripeRows + kStripePadding) * sizeof(float));
    }
    for (; i + kStripeRows <= rows; i += kStripeRows, target += stripe_stride) {
      std::memcpy(target, source + i, kStripeRows * sizeof(float));
    }
    for (; i < rows; ++i) *target++ = source[i];
  }
}

void dot_pairs(Block a, Block b, Shape shape, float* out) {
  for (int64_t r = 0; r < shape.rows; ++r) {
    Vec sum = splat(0);
    for_each_vector(shape.cols, [&](auto lanes) BEVATRON_LANES {
      prefetch_to_l2(b.row(r + kPackLookahead) + lanes.at);
      sum = hn::MulAdd(lanes.load(a.row(r)), lanes.load(b.row(r)), sum);
    });
    out[r] = sum_of(sum);
  }
}

double multiply_in_registers(int64_t steps) {
  constexpr int kChains = 12;
  Vec sums[kChains];
#pragma GCC unroll 12
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = splat(chain);
  const Vec factor = splat(1 / static_cast<float>(steps + 1));
  for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 12
    for (Vec& sum : sums) sum = hn::MulAdd(sum, factor, factor);
  }
  Vec total = splat(0);
#pragma GCC unroll 12
  for (const Vec& sum : sums) total = total + sum;
  // The count depends on the sums, or the compiler would drop them.
  return sum_of(total) > 0 ? 2.0 * kChains * kLanes * static_cast<double>(steps) : 0;
}
