// Two products of a few rows with a matrix that is read where it lies. The first transposes that
// matrix in registers, and the second computes the result's transpose. In both, each sum takes its
// terms in the order of multiply_tile, and so has the same bits.

constexpr int kInPlaceRows = 4;  // Of a tile.

struct FloatWords : FloatTerms {
  static constexpr int64_t kElements = 1;  ///< Of b, in a word.
  static constexpr int kTerms = 1;         ///< Floats of a that go with one.
  static HWY_INLINE Vec term(Vec words, int /*index*/) { return words; }
};

struct Bf16Words : FloatTerms {
  static constexpr int64_t kElements = 2;
  static constexpr int kTerms = 2;
  static HWY_INLINE Vec term(Vec words, int index) {
    return index == 0 ? lower_bf16(bits_of(words)) : upper_bf16(bits_of(words));
  }
};

struct PairedWords : PairedTerms {
  static constexpr int64_t kElements = 2;
  static constexpr int kTerms = 1;
  static HWY_INLINE Vec term(Vec words, int /*index*/) { return words; }
};

/// A run of whole cache lines of both operands.
struct InPlaceLines {
  Block a;
  const std::byte* b;
  int64_t b_stride;
  int64_t lines;
};

/// Some rows of b, from `first` on, that a tile draws in while it computes.
struct Upcoming {
  const std::byte* first = nullptr;
  int64_t rows = 0;
};

template <class Form, int Rows, int Vectors>
HWY_INLINE void add_lines(InPlaceLines run, Upcoming upcoming, Vec (&sums)[Rows][Vectors]) {
  for (int64_t line = 0; line < run.lines; ++line) {
    const std::byte* wanted = upcoming.first + line * kLineBytes;
    for (int64_t j = 0; j < upcoming.rows; ++j, wanted += run.b_stride)
      __builtin_prefetch(wanted, 0, 2);
    // A vector's lines are used up before the next one's, which may share their set of the cache.
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v) {
      const float* a = run.a.data + line * kLineFloats * Form::kTerms;
      const std::byte* b = run.b + v * kLanes * run.b_stride + line * kLineBytes;
#pragma GCC unroll 1
      for (int quartet = 0; quartet < 4; ++quartet, a += 4 * Form::kTerms, b += 4 * kWordBytes) {
        Vec columns[4];
        load_four_columns(b, run.b_stride, columns);
#pragma GCC unroll 8
        for (int k = 0; k < 4 * Form::kTerms; ++k) {
          const Vec column = Form::term(columns[k / Form::kTerms], k % Form::kTerms);
#pragma GCC unroll 8
          for (int r = 0; r < Rows; ++r)
            Form::add(splat(a[r * run.a.stride + k]), column, sums[r][v]);
        }
      }
    }
  }
}

/// Room for one line of each row of a tile's operands, filled up with zeros.
template <class Form>
class PaddedLine {
 public:
  InPlaceLines fill(const InPlaceLines& from, Shape tile, int64_t line, int64_t elements) {
    std::memset(this, 0, sizeof(*this));
    const int64_t bytes = elements * kWordBytes / Form::kElements;
    for (int64_t r = 0; r < tile.rows; ++r)
      std::memcpy(a_[r], from.a.row(r) + line * kFloats, bytes * Form::kTerms);
    for (int64_t j = 0; j < tile.cols; ++j)
      std::memcpy(b_[j], from.b + j * from.b_stride + line * kLineBytes, bytes);
    return {{a_[0], kFloats}, b_[0], kLineBytes, 1};
  }

 private:
  static constexpr int64_t kFloats = kLineFloats * Form::kTerms;
  float a_[kInPlaceRows][kFloats];
  std::byte b_[2 * kLanes][kLineBytes];
};

template <class Form, int Rows, int Vectors>
HWY_NOINLINE void in_place_tile(const Product& p, const UnpackedRows& b, int64_t row, int64_t col,
                                Upcoming upcoming) {
  Vec sums[Rows][Vectors];
  clear(sums);
  constexpr int64_t kLineElements = kLineFloats * Form::kElements;
  const int64_t cols = std::min(p.cols - col, Vectors * kLanes);
  const InPlaceLines whole{{p.a.data + row * p.a.row_stride, p.a.row_stride},
                           b.data + col * b.stride,
                           b.stride,
                           cols == Vectors * kLanes ? p.depth / kLineElements : 0};
  PaddedLine<Form> padded;
  InPlaceLines run = whole;
  for (int64_t line = whole.lines;; ++line) {
    add_lines<Form>(run, std::exchange(upcoming, {}), sums);
    const int64_t left = p.depth - line * kLineElements;
    if (left <= 0) break;
    run = padded.fill(whole, {Rows, cols}, line, std::min(left, kLineElements));
  }
  constexpr int64_t kLast = (Vectors - 1) * kLanes;
  if (cols == Vectors * kLanes) {
    store_tile(p, row, col, Whole{kLast}, sums);
  } else {
    store_tile(p, row, col, Tail{kLast, cols - kLast}, sums);
  }
}

template <class Form, int Rows = kInPlaceRows>
HWY_INLINE void fitting_in_place_tile(const Product& p, const UnpackedRows& b, int64_t row,
                                      int64_t rows, int64_t col, Upcoming upcoming) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return fitting_in_place_tile<Form, Rows - 1>(p, b, row, rows, col, upcoming);
  }
  in_place_tile<Form, Rows, 1>(p, b, row, col, upcoming);
}

template <class Form>
void in_place_tiles(const Product& p, const UnpackedRows& b) {
  const auto ahead_of = [&](int64_t col) { return b.data + col * b.stride + b.lookahead; };
  int64_t col = 0;
  // One row's sums would each wait for the term before, so it takes two vectors at a time.
  for (; p.rows == 1 && col + 2 * kLanes <= p.cols; col += 2 * kLanes)
    in_place_tile<Form, 1, 2>(p, b, 0, col, {ahead_of(col), 2 * kLanes});
  // The tiles of a column share out the fetching, so that memory is busy during all of them.
  const int64_t tiles = ceil_div(p.rows, kInPlaceRows);
  const int64_t rows = ceil_div(p.rows, tiles);
  const int64_t share = ceil_div(kLanes, tiles);
  for (; col < p.cols; col += kLanes) {
    for (int64_t row = 0, fetched = 0; row < p.rows; row += rows, fetched += share) {
      fitting_in_place_tile<Form>(p, b, row, std::min(rows, p.rows - row), col,
                                  {ahead_of(col + fetched), std::min(share, kLanes - fetched)});
    }
  }
}

void multiply_in_place(const Product& p, const UnpackedRows& b) {
  if constexpr (kHasPairs) {
    if (p.paired) return in_place_tiles<PairedWords>(p, b);
  }
  b.is_bf16 ? in_place_tiles<Bf16Words>(p, b) : in_place_tiles<FloatWords>(p, b);
}

template <class Terms, int Rows, int Vectors>
HWY_NOINLINE void mirrored_tile(const MirroredProduct& p, int64_t row, int64_t col) {
  Vec sums[Rows][Vectors];
  clear(sums);
  const int64_t row_stride = p.a.stride;
  const float* a = p.a.row(row);
  const float* b = p.b.data + col / kPanelWidth * p.b.panel_stride;
  const std::byte* upcoming = p.upcoming + row * p.upcoming_stride;
  for (int64_t left = p.depth; left > 0; left -= kLineFloats, upcoming += p.upcoming_step) {
    if (col == 0) {
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) __builtin_prefetch(upcoming + r * p.upcoming_stride, 0, 2);
    }
#pragma GCC unroll 1
    for (const float* end = a + std::min(left, kLineFloats); a < end; ++a, b += kPanelWidth)
      accumulate<Terms>(a, row_stride, b, sums);
  }
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    const Vec bias = splat(p.bias != nullptr ? p.bias[row + r] : 0);
    float* out = p.out.row(row + r) + col;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const Whole lanes{v * kLanes};
      lanes.store(p.adds ? lanes.load(out) + (sums[r][v] + bias) : sums[r][v] + bias, out);
    }
  }
}

template <class Terms, int Vectors = kPanelVectors>
HWY_INLINE void fitting_mirrored_tiles(const MirroredProduct& p, int64_t col) {
  if constexpr (Vectors > 1) {
    if (p.cols - col <= (Vectors - 1) * kLanes)
      return fitting_mirrored_tiles<Terms, Vectors - 1>(p, col);
  }
  if (p.rows == kStripeRows) return mirrored_tile<Terms, kStripeRows, Vectors>(p, 0, col);
  for (int64_t row = 0; row < p.rows; ++row) mirrored_tile<Terms, 1, Vectors>(p, row, col);
}

void multiply_mirrored(const MirroredProduct& p) {
  with_terms(p.paired, [&](auto terms) BEVATRON_LANES {
    for (int64_t col = 0; col < p.cols; col += kPanelWidth)
      fitting_mirrored_tiles<decltype(terms)>(p, col);
  });
}
