// The softmax of attention, a stripe of queries at a time.

HWY_INLINE void zero_masked_vectors(float* row, int64_t n, int64_t width) {
  for (int64_t at = round_up(n, kLanes); at < width; at += kLanes) Whole{at}.store(splat(0), row);
}

HWY_INLINE void scale_row(float* row, int64_t n, Vec factor) {
  for_each_vector(n,
                  [=](auto lanes) BEVATRON_LANES { lanes.store(lanes.load(row) * factor, row); });
}

/// Calls body(r, n, drop) for each row, where drop(value, at) applies its dropout.
template <class Body>
HWY_INLINE void for_each_score_row(const ScoreStripe& stripe, const Body& body) {
  for (int64_t r = 0; r < stripe.rows; ++r) {
    const int64_t n = std::min(stripe.first_seen + r, stripe.width);
    if (stripe.dropouts == nullptr) {
      body(r, n, [](Vec value, int64_t) BEVATRON_LANES { return value; });
    } else {
      body(r, n, [dropout = stripe.dropouts[r]](Vec value, int64_t at) BEVATRON_LANES {
        return value * dropout_factors(dropout, at);
      });
    }
  }
}

void attention_weights(const ScoreStripe& scores, SoftmaxState* states, float* sums,
                       int64_t head_size) {
  const ScoreStripe stripe = scores;
  // All maxima first, so that the rows' reductions overlap instead of holding up the exponentials.
  float maxima[kStripeRows];
  for_each_score_row(stripe, [&](int64_t r, int64_t n, const auto&) BEVATRON_LANES {
    maxima[r] = std::max(states[r].max, row_max<PaddedTail>(stripe.scores + r * stripe.stride, n));
  });
  for_each_score_row(stripe, [&](int64_t r, int64_t n, const auto& drop) BEVATRON_LANES {
    float* row = stripe.scores + r * stripe.stride;
    const Vec max = splat(maxima[r]);
    Vec sum = splat(0);
    for_each_vector<PaddedTail>(n, [&](auto lanes) BEVATRON_LANES {
      const Vec weight = lanes.inside_or(exp(lanes.load(row) - max), 0);
      sum = sum + weight;
      lanes.store(drop(weight, lanes.at), row);
    });
    zero_masked_vectors(row, n, stripe.width);
    SoftmaxState& state = states[r];
    if (state.sum != 0 && state.max != maxima[r]) {
      const Vec shrink = exp(splat(state.max) - max);
      scale_row(sums + r * head_size, head_size, shrink);
      state.sum *= hn::GetLane(shrink);
    }
    state = {maxima[r], state.sum + sum_of(sum)};
  });
}

void attention_finish(const SoftmaxState* states, int64_t rows, float* sums, int64_t head_size,
                      float* log_sums) {
  for (int64_t r = 0; r < rows; ++r) {
    scale_row(sums + r * head_size, head_size, splat(1 / states[r].sum));
    log_sums[r] = states[r].sum;
  }
  for_each_vector(rows, [=](auto lanes) BEVATRON_LANES {
    lanes.store(hn::Log(Floats(), lanes.inside_or(lanes.load(log_sums), 1)), log_sums);
  });
  for (int64_t r = 0; r < rows; ++r) log_sums[r] += states[r].max;
}

/// `slope(score)` is that of the cap which gave the score.
template <class Slope>
HWY_INLINE void score_gradients(const ScoreStripe& stripe, float* grads, const float* log_sums,
                                const float* out_dots, const Slope& slope) {
  for_each_score_row(stripe, [&](int64_t r, int64_t n, const auto& drop) BEVATRON_LANES {
    float* row = stripe.scores + r * stripe.stride;
    float* grad_row = grads + r * stripe.stride;
    const Vec log_sum = splat(log_sums[r]);
    const Vec out_dot = splat(out_dots[r]);
    for_each_vector<PaddedTail>(n, [&](auto lanes) BEVATRON_LANES {
      const Vec score = lanes.load(row);
      const Vec probability = lanes.inside_or(exp(score - log_sum), 0);
      const Vec dropped = drop(probability, lanes.at);
      const Vec grad = hn::MulSub(dropped, lanes.load(grad_row), probability * out_dot);
      lanes.store(dropped, row);
      lanes.store(lanes.inside_or(grad * slope(score), 0), grad_row);
    });
    zero_masked_vectors(row, n, stripe.width);
    zero_masked_vectors(grad_row, n, stripe.width);
  });
}

void attention_gradient(const ScoreStripe& scores, float* grads, const float* log_sums,
                        const float* out_dots) {
  const ScoreStripe stripe = scores;
  if (stripe.soft_cap == 0) {
    return score_gradients(stripe, grads, log_sums, out_dots,
                           [](Vec) BEVATRON_LANES { return splat(1); });
  }
  const Vec inverse_cap = splat(1 / stripe.soft_cap);
  score_gradients(stripe, grads, log_sums, out_dots, [=](Vec score) BEVATRON_LANES {
    const Vec share = score * inverse_cap;
    return hn::NegMulAdd(share, share, splat(1));
  });
}
