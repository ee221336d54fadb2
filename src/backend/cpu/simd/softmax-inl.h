// The softmax of the loss.

/// A NaN may be missed here; it then shows in the exponentials.
HWY_INLINE float row_max(const float* x, int64_t n) {
  Vec even = splat(-kInfinity);
  Vec odd = even;
  int64_t at = 0;
  for (; at + 2 * kLanes <= n; at += 2 * kLanes) {
    even = hn::Max(even, Whole{at}.load(x));
    odd = hn::Max(odd, Whole{at + kLanes}.load(x));
  }
  for_each_vector(n - at, [&](auto lanes) BEVATRON_LANES {
    even = hn::Max(even, lanes.inside_or(lanes.load(x + at), -kInfinity));
  });
  return max_of(hn::Max(even, odd));
}

SoftmaxState softmax_stats(const float* x, int64_t n) {
  const float max = row_max(x, n);
  // Summing in pieces keeps the rounding error small for any vocabulary and vector width.
  constexpr int64_t kPiece = 64 * kLanes;
  double total = 0;
  for (int64_t start = 0; start < n; start += kPiece) {
    Vec sum = splat(0);
    for_each_vector(std::min(kPiece, n - start), [&](auto lanes) BEVATRON_LANES {
      prefetch_to_l2(x + n + start + lanes.at);  // The next row, while memory has nothing to do.
      sum = sum + lanes.inside_or(exp(lanes.load(x + start) - splat(max)), 0);
    });
    total += sum_of(sum);
  }
  return {max, static_cast<float>(total)};
}

/// cap tanh(scale x / cap)
struct SoftCap {
  HWY_INLINE ValueAndSlope at(Vec x) const {
    const Vec share = tanh(x * splat(scale / cap));
    return {share * splat(cap), hn::NegMulAdd(share, share, splat(1)) * splat(scale)};
  }

  float scale;
  float cap;
};

struct NoCap {
  HWY_INLINE ValueAndSlope at(Vec x) const { return {x * splat(scale), splat(scale)}; }

  float scale;
};

template <class Body>
HWY_INLINE void with_cap(double scale, double cap, const Body& body) {
  if (cap > 0) return body(SoftCap{static_cast<float>(scale), static_cast<float>(cap)});
  body(NoCap{static_cast<float>(scale)});
}

void adjust_logits(const LogitOptions& options, const float* x, float* out, int64_t n) {
  with_cap(options.scale, options.soft_cap, [=](auto cap) BEVATRON_LANES {
    for_each_vector(
        n, [=](auto lanes) BEVATRON_LANES { lanes.store(cap.at(lanes.load(x)).value, out); });
  });
}

void exp_slope(const LogitOptions& options, const float* x, float shift, float factor, float* out,
               int64_t n) {
  with_cap(options.scale, options.soft_cap, [=](auto cap) BEVATRON_LANES {
    for_each_vector(n, [=](auto lanes) BEVATRON_LANES {
      const ValueAndSlope logit = cap.at(lanes.load(x));
      lanes.store(splat(factor) * logit.slope * exp(logit.value - splat(shift)), out);
    });
  });
}
