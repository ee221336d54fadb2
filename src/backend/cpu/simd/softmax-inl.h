// The softmax of the loss and of attention.

/// A NaN may be missed here; it then shows in the exponentials.
template <class Last>
HWY_INLINE float row_max(const float* x, int64_t n) {
  Vec even = splat(-kInfinity);
  Vec odd = even;
  int64_t at = 0;
  for (; at + 2 * kLanes <= n; at += 2 * kLanes) {
    even = hn::Max(even, Whole{at}.load(x));
    odd = hn::Max(odd, Whole{at + kLanes}.load(x));
  }
  for_each_vector<Last>(n - at, [&](auto lanes) BEVATRON_LANES {
    even = hn::Max(even, lanes.inside_or(lanes.load(x + at), -kInfinity));
  });
  return max_of(hn::Max(even, odd));
}

SoftmaxState softmax_stats(const float* x, int64_t n) {
  const float max = row_max<Tail>(x, n);
  // Summing in pieces keeps the rounding error small for any vocabulary and vector width.
  constexpr int64_t kPiece = 64 * kLanes;
  double total = 0;
  for (int64_t start = 0; start < n; start += kPiece) {
    Vec sum = splat(0);
    for_each_vector(std::min(kPiece, n - start), [&](auto lanes) BEVATRON_LANES {
      sum = sum + lanes.inside_or(exp(lanes.load(x + start) - splat(max)), 0);
    });
    total += sum_of(sum);
  }
  return {max, static_cast<float>(total)};
}

void scaled_exp(const float* x, float shift, float factor, float* out, int64_t n) {
  for_each_vector(n, [=](auto lanes) BEVATRON_LANES {
    lanes.store(splat(factor) * exp(lanes.load(x) - splat(shift)), out);
  });
}

HWY_INLINE void zero_masked_vectors(float* row, int64_t n, int64_t width) {
  for (int64_t at = round_up(n, kLanes); at < width; at += kLanes) Whole{at}.store(splat(0), row);
}

float attention_weights(float* scores, int64_t n, int64_t width, const RowDropout& row_dropout,
                        SoftmaxState& state) {
  const RowDropout dropout = row_dropout;
  const float max = std::max(state.max, row_max<PaddedTail>(scores, n));
  Vec sum = splat(0);
  for_each_vector<PaddedTail>(n, [&](auto lanes) BEVATRON_LANES {
    Vec weight = lanes.inside_or(exp(lanes.load(scores) - splat(max)), 0);
    sum = sum + weight;
    if (dropout.threshold != 0) weight = weight * dropout_factors(dropout, lanes.at);
    lanes.store(weight, scores);
  });
  zero_masked_vectors(scores, n, width);
  const float shrink = state.sum == 0 ? 1 : hn::GetLane(exp(splat(state.max - max)));
  state = {max, state.sum * shrink + sum_of(sum)};
  return shrink;
}

void attention_gradient(float* scores, float* grads, int64_t n, int64_t width, float log_sum,
                        float out_dot, const RowDropout& row_dropout) {
  for_each_vector<PaddedTail>(n, [=, dropout = row_dropout](auto lanes) BEVATRON_LANES {
    const Vec probability = lanes.inside_or(exp(lanes.load(scores) - splat(log_sum)), 0);
    const Vec dropped =
        dropout.threshold != 0 ? probability * dropout_factors(dropout, lanes.at) : probability;
    const Vec grad = hn::MulSub(dropped, lanes.load(grads), probability * splat(out_dot));
    lanes.store(dropped, scores);
    lanes.store(lanes.inside_or(grad, 0), grads);
  });
  zero_masked_vectors(scores, n, width);
  zero_masked_vectors(grads, n, width);
}
