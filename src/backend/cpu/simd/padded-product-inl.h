// Products of small matrices that are in the cache already. They are shallow, so all that a tile
// does besides multiplying counts.

template <class Terms, bool Adds, int Rows, int Vectors>
HWY_INLINE void padded_tile(const PaddedProduct& p, const float* a, const float* b, float* out) {
  Vec sums[Rows][Vectors];
  clear(sums);
  const int64_t row_stride = p.a.row_stride;
  const int64_t depth_stride = p.a.depth_stride;
  const int64_t b_step = p.b.depth_stride != 0 ? p.b.depth_stride : kPanelWidth;
  for (const float* end = b + p.depth * b_step; b != end; a += depth_stride, b += b_step)
    accumulate<Terms>(a, row_stride, b, sums);
  const int64_t out_stride = p.out.stride;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r, out += out_stride) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const Whole lanes{v * kLanes};
      lanes.store(Adds ? lanes.load(out) + sums[r][v] : sums[r][v], out);
    }
  }
}

/// As many tiles of this width as fit into `cols`, and then a narrower one.
template <class Terms, bool Adds, int Rows, int Vectors = kPanelVectors>
HWY_INLINE void padded_tiles(const PaddedProduct& p, const float* a, const float* b, float* out,
                             int64_t cols, UpcomingRows& upcoming) {
  for (; cols >= Vectors * kLanes; cols -= Vectors * kLanes) {
    upcoming.fetch(2 * Vectors);
    padded_tile<Terms, Adds, Rows, Vectors>(p, a, b, out);
    b += p.b.panel_stride;
    out += Vectors * kLanes;
  }
  if constexpr (Vectors > 1)
    padded_tiles<Terms, Adds, Rows, Vectors - 1>(p, a, b, out, cols, upcoming);
}

template <class Terms, bool Adds>
HWY_NOINLINE void padded_stripes(const PaddedProduct& p, UpcomingRows& upcoming) {
  // Four rows still keep the units busy, so 8 are taken as 4 and 4.
  constexpr int kFewRows = 4;
  for (int64_t row = 0; row < p.rows;) {
    const float* a = p.a.data + row * p.a.row_stride;
    if (const int64_t left = p.rows - row; left > kFewRows && left != int64_t{2} * kFewRows) {
      padded_tiles<Terms, Adds, kStripeRows>(p, a, p.b.data, p.out.row(row), p.cols, upcoming);
      row += kStripeRows;
    } else {
      padded_tiles<Terms, Adds, kFewRows>(p, a, p.b.data, p.out.row(row), p.cols, upcoming);
      row += kFewRows;
    }
  }
}

void multiply_padded(const PaddedProduct& p, UpcomingRows& upcoming) {
  with_terms(p.paired, [&](auto terms) BEVATRON_LANES {
    using Terms = decltype(terms);
    p.adds ? padded_stripes<Terms, true>(p, upcoming) : padded_stripes<Terms, false>(p, upcoming);
  });
}
