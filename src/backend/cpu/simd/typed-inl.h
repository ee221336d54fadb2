// The typed kernels for sums, dropout, rotation and the loss, and the table of them all.

template <class Layout>
void sum_rows(TypedRows x, Shape shape, float* sums) {
  for (int64_t r = 0; r < shape.rows; ++r) {
    const auto* row = x.row<typename Layout::Code>(r);
    for_each_twin<Layout>(shape.cols, [&](auto lanes) BEVATRON_LANES {
      lanes.prefetch(row, 2 * x.stride);
      lanes.add_to(sums, lanes.load(row));
    });
  }
}

template <class Layout>
void dropout_add_rows(const DropoutAddRows& operands) {
  using Code = typename Layout::Code;
  const DropoutAddRows rows = operands;
  const RowDropout& dropout = rows.dropout;
  const Code* bias = rows.bias.row<Code>(0);
  for (int64_t r = 0; r < rows.shape.rows; ++r) {
    const Code* x = rows.x.row<Code>(r);
    const Code* residual = rows.residual.row<Code>(r);
    Code* out = rows.out.row<Code>(r);
    const RandomKey key =
        dropout.threshold != 0 ? dropout.key.with(rows.token_keys[r]) : RandomKey();
    const auto factors_at = [&](uint32_t first) BEVATRON_LANES {
      const WordVec words = random_words(key, Layout::columns() + splat_word(first));
      return hn::IfThenZeroElse(hn::RebindMask(Floats(), words < splat_word(dropout.threshold)),
                                splat(dropout.keep_scale));
    };
    for_each_twin<Layout>(rows.shape.cols, [&](auto lanes) BEVATRON_LANES {
      lanes.prefetch(x, rows.x.stride);
      Twin value = lanes.load(x);
      if (bias != nullptr) value = value + lanes.load(bias);
      const uint32_t first = dropout.first + lanes.at;
      value = value * (dropout.threshold != 0
                           ? Twin{factors_at(first), factors_at(first + Layout::kSecondColumn)}
                           : twin_of(dropout.keep_scale));
      if (residual != nullptr) {
        lanes.prefetch(residual, rows.residual.stride);
        value = value + lanes.load(residual);
      }
      if (rows.out_sums != nullptr) lanes.add_to(rows.out_sums, value);
      lanes.template store<Ties::frequent>(value, out);
    });
  }
}

template <class Layout>
void rotate_halves(const RotationRow& operands) {
  const RotationRow row = operands;
  auto* const x = static_cast<typename Layout::Code*>(row.x);
  const auto* const end = x + row.heads * row.head_size;
  for_each_twin<Layout>(row.pairs, [&](auto lanes) BEVATRON_LANES {
    const Twin cos = lanes.load_floats(row.cos);
    const Twin sin = lanes.load_floats(row.sin) * twin_of(row.sign);
    for (auto* head = x; head < end; head += row.head_size) {
      lanes.prefetch(head, 2 * row.stride);
      lanes.prefetch(head + row.pairs, 2 * row.stride);
      const Twin first = lanes.load(head);
      const Twin second = lanes.load(head + row.pairs);
      lanes.store(mul_take(second, sin, first * cos), head);
      lanes.store(mul_add(first, sin, second * cos), head + row.pairs);
    }
  });
}

template <class Layout>
void rotate_neighbours(const RotationRow& operands) {
  const RotationRow row = operands;
  auto* const x = static_cast<typename Layout::Code*>(row.x);
  const auto* const end = x + row.heads * row.head_size;
  for_each_twin<Layout>(2 * row.pairs, [&](auto lanes) BEVATRON_LANES {
    const Twin cos = lanes.load_floats(row.cos);
    const Twin sin = lanes.load_floats(row.sin) * twin_of(row.sign);
    for (auto* head = x; head < end; head += row.head_size) {
      lanes.prefetch(head, 2 * row.stride);
      const Twin value = lanes.load(head);
      lanes.store(mul_add(Layout::swap_neighbours(value), sin, value * cos), head);
    }
  });
}

template <class Layout>
float largest_in_row(const void* x, float scale, int64_t n) {
  Twin max = twin_of(-kInfinity);
  for_each_twin<Layout>(n, [&](auto lanes) BEVATRON_LANES {
    const Twin value = lanes.inside_or(
        lanes.load(static_cast<const typename Layout::Code*>(x)) * twin_of(scale), -kInfinity);
    max = {hn::Max(max.a, value.a), hn::Max(max.b, value.b)};
  });
  return max_of(hn::Max(max.a, max.b));
}

template <class Layout>
double exponentials(const LogitOptions& options, const void* x, float shift, float* by_column,
                    int64_t n) {
  // Summing in pieces keeps the rounding error small for any vocabulary and vector width.
  constexpr int64_t kPiece = 64 * kTwinLanes;
  const auto exponential = [shift](Vec logit) BEVATRON_LANES {
    const Vec exponent = (logit - splat(shift)) * splat(std::numbers::log2e_v<float>);
    const PowerOfTwo power = power_of_two<Layout::kIsNarrow>(exponent);
    return hn::IfThenZeroElse(exponent < splat(-125), power.whole * power.fraction);
  };
  double total = 0;
  with_cap(options.scale, options.soft_cap, [&](auto cap) BEVATRON_LANES {
    for (int64_t start = 0; start < n; start += kPiece) {
      const auto* piece = static_cast<const typename Layout::Code*>(x) + start;
      Twin sum = twin_of(0);
      for_each_twin<Layout>(std::min(kPiece, n - start), [&](auto lanes) BEVATRON_LANES {
        lanes.prefetch(piece + n, 0);  // The next row, while memory has nothing to do.
        const Twin values = lanes.load(piece);
        const ValueAndSlope a = cap.at(values.a);
        const ValueAndSlope b = cap.at(values.b);
        const Twin terms = lanes.inside_or({exponential(a.value), exponential(b.value)}, 0);
        sum = sum + terms;
        if (by_column != nullptr)
          store_twin(terms * Twin{a.slope, b.slope}, by_column + start + lanes.at);
      });
      total += sum_of(sum);
    }
  });
  return total;
}

template <class Layout>
void store_scaled(const float* by_column, float factor, void* out, int64_t n) {
  for_each_twin<Layout>(n, [&](auto lanes) BEVATRON_LANES {
    lanes.store(load_twin(by_column + lanes.at) * twin_of(factor),
                static_cast<typename Layout::Code*>(out));
  });
}

template <class Layout>
constexpr TypedKernels kTypedKernels{order_columns<Layout>,       sum_rows<Layout>,
                                     dropout_add_rows<Layout>,    activate_rows<Layout, false>,
                                     activate_rows<Layout, true>, norm_rows<Layout, false>,
                                     norm_rows<Layout, true>,     rotate_halves<Layout>,
                                     rotate_neighbours<Layout>,   largest_in_row<Layout>,
                                     exponentials<Layout>,        store_scaled<Layout>};

/// Null where fp16 is emulated, which is no slower in a pass of its own.
template <class Format = F16Format>
constexpr const TypedKernels* f16_kernels() {
  if constexpr (std::is_same_v<typename Format::Code, uint16_t>) {
    return nullptr;
  } else {
    return &kTypedKernels<HalvesLayout<Format>>;
  }
}

constexpr KernelsByType kKernelsByType{&kTypedKernels<HalvesLayout<F32Format>>,
                                       &kTypedKernels<Bf16Layout>, f16_kernels()};
