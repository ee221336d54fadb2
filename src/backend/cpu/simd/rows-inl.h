// Row kernels for fp32 alone: sums, factors, initialisation and the optimizer.

void dropout_add(const float* x, const float* bias, const float* residual,
                 const RowDropout& row_dropout, float* out, int64_t n) {
  for_each_vector(n, [=, dropout = row_dropout](auto lanes) BEVATRON_LANES {
    Vec value = lanes.load(x);
    if (bias != nullptr) value = value + lanes.load(bias);
    value = value * (dropout.threshold != 0 ? dropout_factors(dropout, lanes.at)
                                            : splat(dropout.keep_scale));
    if (residual != nullptr) value = value + lanes.load(residual);
    lanes.store(value, out);
  });
}

float dot(const float* a, const float* b, const float* gain, int64_t n) {
  Vec sum = splat(0);
  for_each_vector(n, [&](auto lanes) BEVATRON_LANES {
    const Vec left = gain != nullptr ? lanes.load(a) * lanes.load(gain) : lanes.load(a);
    sum = hn::MulAdd(left, lanes.load(b), sum);
  });
  return sum_of(sum);
}

void scale(const float* x, float factor, const float* gain, const float* addend, float* out,
           int64_t n) {
  for_each_vector(n, [=](auto lanes) BEVATRON_LANES {
    const Vec shift = addend != nullptr ? lanes.load(addend) : splat(0);
    lanes.store(hn::MulAdd(lanes.load(x) * splat(factor), lanes.load(gain), shift), out);
  });
}

void scale_backward(const ScaleRowBackward& operands, float factor, float aligned, int64_t n) {
  for_each_vector(n, [=, row = operands](auto lanes) BEVATRON_LANES {
    const Vec normal = lanes.load(row.x) * splat(factor);
    const Vec out_grad = lanes.load(row.out_grad);
    lanes.store(hn::MulAdd(out_grad, normal, lanes.load(row.gain_grad)), row.gain_grad);
    const Vec projected = hn::NegMulAdd(normal, splat(aligned), out_grad * lanes.load(row.gain));
    lanes.store(projected * splat(factor), row.x_grad);
  });
}

/// Box and Muller's transform of elements 2i and 2i + 1 of the stream, 24 bits of each.
void normal(RandomKey key, uint32_t first, float deviation, float* out, int64_t n) {
  for_each_vector(n, [=](auto lanes) BEVATRON_LANES {
    const WordVec index = hn::ShiftLeft<1>(indices_from(first + lanes.at));
    const auto uniform = [key](WordVec indices) BEVATRON_LANES {
      const auto top = hn::BitCast(SignedWords(), hn::ShiftRight<8>(random_words(key, indices)));
      return (hn::ConvertTo(Floats(), top) + splat(1)) * splat(0x1p-24F);
    };
    const Vec radius = hn::Sqrt(hn::Abs(splat(2) * hn::Log(Floats(), uniform(index))));
    const Vec angle = splat(2 * std::numbers::pi_v<float>) * uniform(index + splat_word(1));
    lanes.store(splat(deviation) * radius * hn::Cos(Floats(), angle), out);
  });
}

float sum_squares(const float* x, int64_t n) {
  // Two halves, as two chains of additions and two streams from memory.
  const int64_t half = n / 2;
  Vec low = splat(0);
  Vec high = splat(0);
  for_each_vector(half, [&](auto lanes) BEVATRON_LANES {
    low = hn::MulAdd(lanes.load(x), lanes.load(x), low);
    high = hn::MulAdd(lanes.load(x + half), lanes.load(x + half), high);
  });
  return sum_of(low + high) + (n % 2 == 1 ? x[n - 1] * x[n - 1] : 0);
}

void adamw(const AdamRow& operands, int64_t n) {
  for_each_vector(n, [row = operands](auto lanes) BEVATRON_LANES {
    const Vec grad = lanes.load(row.grad) * splat(row.grad_scale);
    Vec mean = lanes.load(row.mean);
    Vec variance = lanes.load(row.variance);
    mean = hn::MulAdd(grad - mean, splat(row.mean_rate), mean);
    variance = hn::MulAdd(hn::MulSub(grad, grad, variance), splat(row.variance_rate), variance);
    const Vec root = hn::MulAdd(hn::Sqrt(variance), splat(row.root_correction), splat(row.epsilon));
    const Vec decayed = lanes.load(row.master) * splat(row.decay_factor);
    lanes.store(mean, row.mean);
    lanes.store(variance, row.variance);
    lanes.store(hn::NegMulAdd(mean / root, splat(row.step_size), decayed), row.master);
  });
}
