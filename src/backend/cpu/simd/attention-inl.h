// The softmax of attention, a stripe of queries at a time.

/// A cheaper exp(x) for x up to about 0. Its error is small beside 1, if not beside the result.
HWY_INLINE Vec softmax_exp(Vec x) {
  const PowerOfTwo power = power_of_two<false>(x * splat(std::numbers::log2e_v<float>));
  return hn::IfThenZeroElse(x < splat(-87), power.whole * power.fraction);
}

/// Caps the scores where that is asked for, and makes those that a row does not see minus infinity.
/// Returns the positive factor by which they are still to be scaled.
HWY_INLINE float prepare_scores(const ScoreStripe& stripe) {
  const bool adjusts = stripe.soft_cap > 0 || stripe.scale <= 0;
  const Vec places = hn::Iota(Floats(), 0);
  for (int64_t r = 0; r < stripe.rows; ++r) {
    float* row = stripe.scores.row(r);
    if (adjusts) adjust_logits({stripe.scale, stripe.soft_cap}, row, row, stripe.width);
    const int64_t first = std::clamp<int64_t>(stripe.first_seen + r, 0, stripe.width);
    const int64_t end = std::clamp<int64_t>(stripe.end_seen + r, 0, stripe.keys);
    for (Whole lanes{0}; lanes.at < first; lanes.at += kLanes) {
      const auto unseen = places < splat(static_cast<float>(first - lanes.at));
      lanes.store(hn::IfThenElse(unseen, splat(-kInfinity), lanes.load(row)), row);
    }
    for (Whole lanes{end & -kLanes}; lanes.at < stripe.width; lanes.at += kLanes) {
      const auto seen = places < splat(static_cast<float>(end - lanes.at));
      lanes.store(hn::IfThenElse(seen, lanes.load(row), splat(-kInfinity)), row);
    }
  }
  return adjusts ? 1 : stripe.scale;
}

HWY_INLINE void scale_row(float* row, int64_t n, Vec factor) {
  for_each_vector(n,
                  [=](auto lanes) BEVATRON_LANES { lanes.store(lanes.load(row) * factor, row); });
}

/// Calls body(r, drop) for each row, where drop(value, at) zeroes what is dropped.
template <class Body>
HWY_INLINE void for_each_score_row(const ScoreStripe& stripe, const Body& body) {
  for (int64_t r = 0; r < stripe.rows; ++r) {
    if (stripe.dropouts == nullptr) {
      body(r, [](Vec value, int64_t) BEVATRON_LANES { return value; });
    } else {
      body(r, [dropout = stripe.dropouts[r]](Vec value, int64_t at) BEVATRON_LANES {
        const WordVec words = random_words(dropout.key, indices_from(dropout.first + at));
        return hn::IfThenZeroElse(hn::RebindMask(Floats(), words < splat_word(dropout.threshold)),
                                  value);
      });
    }
  }
}

/// A NaN may be missed here; it then shows in the exponentials.
HWY_INLINE float largest_score(const float* row, int64_t width) {
  Vec even = Whole{width - kLanes}.load(row);
  Vec odd = even;
  for (int64_t at = 0; at + 2 * kLanes <= width; at += 2 * kLanes) {
    even = hn::Max(even, Whole{at}.load(row));
    odd = hn::Max(odd, Whole{at + kLanes}.load(row));
  }
  return max_of(hn::Max(even, odd));
}

void attention_weights(const ScoreStripe& scores, AttentionState* states, Tile sums,
                       int64_t head_size) {
  const ScoreStripe stripe = scores;
  const float factor = prepare_scores(stripe);
  // All maxima first, so that the rows' reductions overlap instead of holding up the exponentials.
  float maxima[kStripeRows];
  for (int64_t r = 0; r < stripe.rows; ++r)
    maxima[r] = std::max(states[r].max, factor * largest_score(stripe.scores.row(r), stripe.width));
  for_each_score_row(stripe, [&](int64_t r, const auto& drop) BEVATRON_LANES {
    float* row = stripe.scores.row(r);
    const Vec max = splat(maxima[r]);
    Vec sum = splat(0);
    for (Whole lanes{0}; lanes.at < stripe.width; lanes.at += kLanes) {
      // Not fused, so that the greatest score gives exactly 1, however great it is.
      const Vec weight = softmax_exp(lanes.load(row) * splat(factor) - max);
      sum = sum + weight;
      lanes.store(drop(weight, lanes.at), row);
    }
    AttentionState& state = states[r];
    if (state.sum != 0 && state.max != maxima[r]) {
      const Vec shrink = softmax_exp(splat(state.max) - max);
      scale_row(sums.row(r), head_size, shrink);
      state.sum *= hn::GetLane(shrink);
    }
    state = {maxima[r], state.sum + sum_of(sum)};
  });
}

void attention_finish(const AttentionState* states, float keep_scale, Shape shape, Tile sums,
                      float* log_sums) {
  for (int64_t r = 0; r < shape.rows; ++r) {
    scale_row(sums.row(r), shape.cols, splat(keep_scale / states[r].sum));
    log_sums[r] = states[r].sum;
  }
  for_each_vector(shape.rows, [=](auto lanes) BEVATRON_LANES {
    lanes.store(hn::Log(Floats(), lanes.inside_or(lanes.load(log_sums), 1)), log_sums);
  });
  for (int64_t r = 0; r < shape.rows; ++r) log_sums[r] += states[r].max;
}

/// `uncap(grad, score)` takes a gradient back through the cap which gave the score.
template <class Uncap>
HWY_INLINE void score_gradients(const ScoreStripe& stripe, float* grads, const float* log_sums,
                                const float* out_dots, const Uncap& uncap) {
  const Vec factor = splat(prepare_scores(stripe));
  const Vec scale = splat(stripe.scale);
  const Vec keep_scale = splat(stripe.dropouts != nullptr ? stripe.dropouts->keep_scale : 1);
  for_each_score_row(stripe, [&](int64_t r, const auto& drop) BEVATRON_LANES {
    float* row = stripe.scores.row(r);
    float* grad_row = grads + r * stripe.scores.stride;
    const Vec log_sum = splat(log_sums[r]);
    const Vec out_dot = splat(out_dots[r] * stripe.scale);
    for (Whole lanes{0}; lanes.at < stripe.width; lanes.at += kLanes) {
      const Vec score = lanes.load(row);
      const Vec probability = softmax_exp(score * factor - log_sum);
      const Vec kept = drop(keep_scale, lanes.at);
      const Vec pull = hn::MulSub(lanes.load(grad_row), kept * scale, out_dot);
      lanes.store(stripe.dropouts != nullptr ? probability * kept : probability, row);
      lanes.store(uncap(probability * pull, score), grad_row);
    }
  });
}

void attention_gradient(const ScoreStripe& scores, float* grads, const float* log_sums,
                        const float* out_dots) {
  const ScoreStripe stripe = scores;
  if (stripe.soft_cap == 0) {
    return score_gradients(stripe, grads, log_sums, out_dots,
                           [](Vec grad, Vec) BEVATRON_LANES { return grad; });
  }
  const Vec inverse_cap = splat(1 / stripe.soft_cap);
  score_gradients(stripe, grads, log_sums, out_dots, [=](Vec grad, Vec score) BEVATRON_LANES {
    const Vec share = score * inverse_cap;  // Infinite for a key that is not seen.
    return grad * hn::Max(hn::NegMulAdd(share, share, splat(1)), splat(0));
  });
}

void pair_along(Block from, Shape shape, Tile to) {
  for (int64_t r = 0; r < shape.rows; ++r) {
    const float* row = from.row(r);
    for (int64_t at = 0; at < shape.cols; at += 2 * kLanes) {
      Whole{at / 2}.store(PairedTerms::narrow(Whole{at}.load(row), Whole{at + kLanes}.load(row)),
                          to.row(r));
    }
  }
}

void pair_down(Block from, Shape shape, Tile to) {
  for (int64_t r = 0; r < shape.rows; r += 2) {
    for (Whole lanes{0}; lanes.at < shape.cols; lanes.at += kLanes) {
      Bf16Layout::store<Ties::rare>({lanes.load(from.row(r)), lanes.load(from.row(r + 1))},
                                    reinterpret_cast<uint16_t*>(to.row(r / 2) + lanes.at));
    }
  }
}
