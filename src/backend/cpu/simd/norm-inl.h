// LayerNorm and RMSNorm. Each passes over a row twice, and draws the next into the cache meanwhile.

/// A run normalises to (x - mean) * scale. With g = out_grad * gain, the last two are the means of
/// g, under LayerNorm, and of g times that.
struct Moments {
  float mean;
  float scale;
  float mean_grad;
  float aligned;
};

template <class Layout, bool Backward>
HWY_INLINE Moments moments_of(const NormOptions& options, const typename Layout::Code* x,
                              const typename Layout::Code* gain,
                              const typename Layout::Code* out_grad, int64_t n) {
  const float share = 1.0F / static_cast<float>(n);
  const bool centers = options.kind == NormKind::layer;
  const Twin gain_offset = twin_of(options.zero_centered ? 1 : 0);
  // The variance is a difference. Where that would cancel more than a bit, a second pass takes it
  // around the mean that the first has found.
  for (float origin = 0;;) {
    Twin sum = twin_of(0);
    Twin squares = sum;
    Twin grads = sum;
    Twin products = sum;
    for_each_twin<Layout>(n, [&](auto lanes) BEVATRON_LANES {
      const Twin value = lanes.inside_or(lanes.load(x) - twin_of(origin), 0);
      sum = sum + value;
      squares = mul_add(value, value, squares);
      if constexpr (Backward) {
        const Twin grad = lanes.load(out_grad) * (lanes.load(gain) + gain_offset);
        grads = grads + grad;
        products = mul_add(grad, value, products);
      }
    });
    const float mean = centers ? sum_of(sum) * share : 0;
    const float variance = sum_of(squares) * share - mean * mean;
    if (origin == 0 && mean * mean > variance) {
      origin = mean;
      continue;
    }
    const float scale =
        1 / std::sqrt((variance < 0 ? 0 : variance) + static_cast<float>(options.epsilon));
    const float mean_grad = Backward && centers ? sum_of(grads) * share : 0;
    return {origin + mean, scale, mean_grad,
            Backward ? (sum_of(products) * share - mean * mean_grad) * scale : 0};
  }
}

template <class Layout, bool Backward>
void norm_rows(const NormRows& operands) {
  using Code = typename Layout::Code;
  const NormRows rows = operands;
  const Code* gain = rows.gain.row<Code>(0);
  const Code* bias = rows.bias.row<Code>(0);
  const Twin gain_offset = twin_of(rows.options.zero_centered ? 1 : 0);
  for (int64_t r = 0; r < rows.shape.rows; ++r) {
    for (int64_t first = 0; first < rows.shape.cols; first += rows.run) {
      const auto run_of = [&](const TypedRows& operand) {
        return operand.data != nullptr ? operand.row<Code>(r) + first : nullptr;
      };
      const Code* x = run_of(rows.x);
      const Code* out_grad = run_of(rows.out_grad);
      const Code* addend = run_of(rows.addend);
      Code* x_grad = run_of(rows.x_grad);
      Code* out = run_of(rows.out);
      const Moments moments =
          moments_of<Layout, Backward>(rows.options, x, gain, out_grad, rows.run);
      for_each_twin<Layout>(rows.run, [&](auto lanes) BEVATRON_LANES {
        lanes.prefetch(x, rows.x.stride);
        const Twin normal = (lanes.load(x) - twin_of(moments.mean)) * twin_of(moments.scale);
        const Twin gains = lanes.load(gain) + gain_offset;
        if constexpr (Backward) {
          lanes.prefetch(out_grad, rows.out_grad.stride);
          lanes.prefetch(x_grad, rows.x_grad.stride);
          const Twin given = lanes.load(out_grad);
          if (rows.gain_sums != nullptr) lanes.add_to(rows.gain_sums, given * normal);
          if (rows.bias_sums != nullptr) lanes.add_to(rows.bias_sums, given);
          const Twin centered = mul_add(given, gains, twin_of(-moments.mean_grad));
          Twin grad = mul_take(normal, twin_of(moments.aligned), centered) * twin_of(moments.scale);
          if (addend != nullptr) {
            lanes.prefetch(addend, rows.addend.stride);
            const Twin passing = lanes.load(addend);
            if (rows.addend_sums != nullptr) lanes.add_to(rows.addend_sums, passing);
            grad = grad + passing;
          }
          lanes.store(grad, x_grad);
          if (out == nullptr) return;
        } else {
          lanes.prefetch(out, rows.out.stride);
        }
        lanes.store(bias != nullptr ? mul_add(normal, gains, lanes.load(bias)) : normal * gains,
                    out);
      });
    }
  }
}
