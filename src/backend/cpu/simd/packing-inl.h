// The packing that feeds the matrix product.

constexpr int64_t kWordBytes = sizeof(float);
// Packing reads short runs from many pages, which the hardware does not foresee.
constexpr int64_t kPackLookahead = 4;

/// Each bf16 value of a row paired with the one below it, or with zero.
template <class Lanes>
HWY_INLINE Vec load_pairs(Lanes lanes, const uint16_t* row, const uint16_t* below) {
  const WordVec first = hn::ShiftRight<16>(bits_of(load_as(Bf16Format(), lanes, row)));
  if (below == nullptr) return from_bits(first);
  return from_bits(hn::Or(first, bits_of(load_as(Bf16Format(), lanes, below))));
}

/// Calls store(index, lanes, pairs) along each two rows.
template <class Store>
HWY_INLINE void for_each_pair(const void* from, int64_t stride, Shape shape, const Store& store) {
  const auto* row = static_cast<const uint16_t*>(from);
  for (int64_t r = 0; r < shape.rows; r += 2, row += 2 * stride) {
    for (int64_t at = 0; at < shape.cols; at += 2 * kLineFloats) {
      __builtin_prefetch(row + 2 * kPackLookahead * stride + at);
      __builtin_prefetch(row + (2 * kPackLookahead + 1) * stride + at);
    }
    const uint16_t* below = r + 1 < shape.rows ? row + stride : nullptr;
    for_each_vector(shape.cols, [=](auto lanes) BEVATRON_LANES {
      store(r / 2, lanes, load_pairs(lanes, row, below));
    });
  }
}

void pair_rows(const void* from, int64_t stride, Shape shape, Tile to) {
  for_each_pair(from, stride, shape, [=](int64_t k, auto lanes, Vec pairs) BEVATRON_LANES {
    lanes.store(pairs, to.row(k));
  });
}

void pack(DType dtype, bool paired, const void* from, int64_t stride, Shape shape, float* to,
          int64_t panel_stride) {
  const auto store = [=](int64_t k, auto lanes, Vec words) BEVATRON_LANES {
    const auto at = static_cast<uint64_t>(lanes.at);
    hn::Store(words, Floats(),
              to + k * kPanelWidth + at / kPanelWidth * panel_stride + at % kPanelWidth);
  };
  if (paired) return for_each_pair(from, stride, shape, store);
  with_format(dtype, [&](auto format) BEVATRON_LANES {
    const auto* row = static_cast<const typename decltype(format)::Code*>(from);
    for (int64_t k = 0; k < shape.rows; ++k, row += stride) {
      for_each_vector(shape.cols, [=](auto lanes) BEVATRON_LANES {
        __builtin_prefetch(row + kPackLookahead * stride + lanes.at, 0, 2);
        store(k, lanes, load_as(format, lanes, row));
      });
    }
  });
}

#if HWY_TARGET == HWY_SCALAR
HWY_INLINE void load_four_columns(const std::byte* from, int64_t /*stride*/, Vec (&columns)[4]) {
  for (int k = 0; k < 4; ++k) std::memcpy(&columns[k].raw, from + k * kWordBytes, kWordBytes);
}
#else
/// Four words from each of the places that lie `step` bytes apart.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_quartets(Tag tag, const std::byte* from, int64_t step) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    const hn::Repartition<uint8_t, Tag> bytes;
    return hn::BitCast(tag, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(from)));
  } else {
    const hn::Half<Tag> half;
    constexpr int64_t kQuartets = hn::MaxLanes(Tag()) / 8;
    return hn::Combine(tag, load_quartets(half, from + kQuartets * step, step),
                       load_quartets(half, from, step));
  }
}

/// Four neighbouring columns of as many rows as a vector has lanes.
HWY_INLINE void load_four_columns(const std::byte* from, int64_t stride, Vec (&columns)[4]) {
  const Words words;
  const hn::Repartition<uint64_t, Words> pairs;
  const WordVec row0 = load_quartets(words, from, 4 * stride);
  const WordVec row1 = load_quartets(words, from + stride, 4 * stride);
  const WordVec row2 = load_quartets(words, from + 2 * stride, 4 * stride);
  const WordVec row3 = load_quartets(words, from + 3 * stride, 4 * stride);
  const auto low01 = hn::BitCast(pairs, hn::InterleaveLower(words, row0, row1));
  const auto high01 = hn::BitCast(pairs, hn::InterleaveUpper(words, row0, row1));
  const auto low23 = hn::BitCast(pairs, hn::InterleaveLower(words, row2, row3));
  const auto high23 = hn::BitCast(pairs, hn::InterleaveUpper(words, row2, row3));
  columns[0] = hn::BitCast(Floats(), hn::InterleaveLower(pairs, low01, low23));
  columns[1] = hn::BitCast(Floats(), hn::InterleaveUpper(pairs, low01, low23));
  columns[2] = hn::BitCast(Floats(), hn::InterleaveLower(pairs, high01, high23));
  columns[3] = hn::BitCast(Floats(), hn::InterleaveUpper(pairs, high01, high23));
}
#endif

/// Transposes as many rows as a vector has lanes; returns how far along them it got.
HWY_INLINE int64_t transpose_rows(Block from, int64_t depth, float* to) {
  int64_t k = 0;
  for (; k + 4 <= depth; k += 4) {
    for (int64_t r = k / 4 % 4; r < kLanes; r += 4) prefetch_to_l2(from.row(kLanes + r) + k);
    Vec columns[4];
    load_four_columns(reinterpret_cast<const std::byte*>(from.data + k), from.stride * kWordBytes,
                      columns);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) hn::Store(columns[i], Floats(), to + (k + i) * kPanelWidth);
  }
  return k;
}

void pack_transposed(Block from, int64_t cols, int64_t depth, float* panel) {
  for (int64_t first = 0; first < cols; first += kLanes) {
    const bool is_whole = first + kLanes <= cols;
    const int64_t done = is_whole ? transpose_rows(from.from(first), depth, panel + first) : 0;
    for (int64_t k = done; k < depth; ++k) {
      float* to = panel + k * kPanelWidth;
      Whole{first}.store(splat(0), to);
      for (int64_t col = first; col < std::min(first + kLanes, cols); ++col)
        to[col] = from.row(col)[k];
    }
  }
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
