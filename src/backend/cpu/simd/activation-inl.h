// Activation functions and their derivatives. Each is taken in two steps, since one long chain of
// dependent instructions would leave most of a core idle: start() finds the exponentials of a
// piece of the row, and finish() goes on from them. `Narrow` results need fewer digits.

/// 1 + 2^x. It may lose a NaN, which its callers get back when they multiply by their input.
template <bool Narrow>
HWY_INLINE Vec one_plus_power(Vec x) {
  const PowerOfTwo power = power_of_two<Narrow>(hn::Min(hn::Max(x, splat(-126)), splat(126)));
  return hn::MulAdd(power.whole, power.fraction, splat(1));
}

/// sigmoid(x) is 1 / one_plus_power(kFalling x).
constexpr float kFalling = -std::numbers::log2e_v<float>;

/// x / 2 (1 + tanh u), which is x sigmoid(2 u).
struct GeluTanh {
  static constexpr float kLinear = 2 * 0.7978845608F;
  static constexpr float kCubic = kLinear * 0.044715F;

  template <bool Narrow>
  static HWY_INLINE Vec start(Vec x) {
    return one_plus_power<Narrow>(x * polynomial(x * x, {kFalling * kLinear, kFalling * kCubic}));
  }
  static HWY_INLINE ValueAndSlope finish(Vec x, Vec denominator) {
    const Vec gate = splat(1) / denominator;
    const Vec value = x * gate;
    const Vec inner_slope = polynomial(x * x, {kLinear, 3 * kCubic});
    return {value, hn::MulAdd(hn::NegMulAdd(value, gate, value), inner_slope, gate)};
  }
};

struct GeluErf {
  template <bool Narrow>
  static HWY_INLINE Vec start(Vec x) {
    constexpr float kLog2OfPeak = -1.3257480647F;
    const PowerOfTwo power =
        power_of_two<Narrow>(hn::Max(polynomial(x * x, {kLog2OfPeak, kFalling / 2}), splat(-126)));
    return power.whole * power.fraction;
  }
  static HWY_INLINE ValueAndSlope finish(Vec x, Vec density) {
    // Abramowitz and Stegun 26.2.17: the normal distribution's tail to 7.5e-8.
    const Vec magnitude = hn::Abs(x);
    const Vec t = splat(1) / hn::MulAdd(magnitude, splat(0.2316419F), splat(1));
    const Vec tail =
        density * t *
        polynomial(t, {0.319381530F, -0.356563782F, 1.781477937F, -1.821255978F, 1.330274429F});
    const Vec gate = hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
    return {hn::NegMulAdd(magnitude, tail, hn::Max(x, splat(0))), hn::MulAdd(x, density, gate)};
  }
};

struct Silu {
  template <bool Narrow>
  static HWY_INLINE Vec start(Vec x) {
    return one_plus_power<Narrow>(x * splat(kFalling));
  }
  static HWY_INLINE ValueAndSlope finish(Vec x, Vec denominator) {
    const Vec gate = splat(1) / denominator;
    const Vec value = x * gate;
    return {value, hn::MulAdd(value, splat(1) - gate, gate)};
  }
  static HWY_INLINE ValueAndSlope at(Vec x) { return finish(x, start<false>(x)); }
};

struct QuickGelu {
  static constexpr float kSharpness = 1.702F;

  template <bool Narrow>
  static HWY_INLINE Vec start(Vec x) {
    return one_plus_power<Narrow>(x * splat(kFalling * kSharpness));
  }
  static HWY_INLINE ValueAndSlope finish(Vec x, Vec denominator) {
    const Vec gate = splat(1) / denominator;
    const Vec value = x * gate;
    return {value, hn::MulAdd(value * splat(kSharpness), splat(1) - gate, gate)};
  }
};

struct Sigmoid {
  template <bool Narrow>
  static HWY_INLINE Vec start(Vec x) {
    return sigmoid(x);
  }
  static HWY_INLINE ValueAndSlope finish(Vec /*x*/, Vec value) {
    return {value, hn::NegMulAdd(value, value, value)};
  }
};

struct Relu {
  template <bool Narrow>
  static HWY_INLINE Vec start(Vec x) {
    return hn::IfThenZeroElse(x < splat(0), x);
  }
  static HWY_INLINE ValueAndSlope finish(Vec x, Vec positive) {
    return {positive, hn::IfThenElseZero(x > splat(0), splat(1))};
  }
};

struct SquaredRelu : Relu {
  static HWY_INLINE ValueAndSlope finish(Vec /*x*/, Vec positive) {
    return {positive * positive, positive + positive};
  }
};

/// Any of them, behind a call. The rarer functions and operands share one loop in this way.
template <bool Narrow>
HWY_NOINLINE void any_function(Activation kind, const Twin& x, Twin& values, Twin& slopes) {
  const auto apply = [&]<class Function>(Function) BEVATRON_LANES {
    const ValueAndSlope a = Function::finish(x.a, Function::template start<Narrow>(x.a));
    const ValueAndSlope b = Function::finish(x.b, Function::template start<Narrow>(x.b));
    values = {a.value, b.value};
    slopes = {a.slope, b.slope};
  };
  switch (kind) {
    case Activation::gelu_tanh: return apply(GeluTanh());
    case Activation::gelu_erf: return apply(GeluErf());
    case Activation::squared_relu: return apply(SquaredRelu());
    case Activation::quick_gelu: return apply(QuickGelu());
    case Activation::relu: return apply(Relu());
    case Activation::sigmoid: return apply(Sigmoid());
    default: return apply(Silu());
  }
}

/// Stands for any_function().
struct AnyFunction {};

/// One row's work. Only that with AnyFunction honours limits, and reaches the row's tail.
template <class Layout>
struct ActivationRow {
  using Code = typename Layout::Code;

  ActivationRow(const ActivationRows& all, int64_t index)
      : rows(all),
        x(all.x.row<Code>(index)),
        factor(all.factor.row<Code>(index)),
        out_grad(all.out_grad.row<Code>(index)),
        out(all.out.row<Code>(index)),
        x_grad(all.x_grad.row<Code>(index)),
        factor_grad(all.factor_grad.row<Code>(index)),
        scale(all.row_scales != nullptr ? all.row_scales[index] : 1),
        bound(all.limits.clamp > 0 ? static_cast<float>(all.limits.clamp) : kInfinity) {}

  /// Returns its terms of the gradient of the row's scale.
  template <class Function, bool Backward, class Lanes>
  HWY_INLINE Twin work(Lanes lanes, [[maybe_unused]] const float* started) const {
    constexpr bool kAny = std::is_same_v<Function, AnyFunction>;
    const Twin input = lanes.load(x);
    const Twin given = factor != nullptr ? lanes.load(factor) : twin_of(1);
    Twin up = given;
    Twin value = twin_of(0);
    Twin slope = twin_of(0);
    if constexpr (kAny) {
      const auto cut = [&](Vec v) BEVATRON_LANES {
        return hn::IfThenElse(v > splat(bound), splat(bound), v);
      };
      const auto clamp = [&](Vec v) BEVATRON_LANES { return hn::CopySign(cut(hn::Abs(v)), v); };
      any_function<Layout::kIsNarrow>(rows.kind, {cut(input.a), cut(input.b)}, value, slope);
      if (rows.limits)
        up = Twin{clamp(up.a), clamp(up.b)} + twin_of(static_cast<float>(rows.limits.offset));
    } else {
      const ValueAndSlope a = Function::finish(input.a, Whole{0}.load(started));
      const ValueAndSlope b = Function::finish(input.b, Whole{kLanes}.load(started));
      value = {a.value, b.value};
      slope = {a.slope, b.slope};
    }
    Twin result = factor != nullptr ? value * up : value;
    Twin to_scale = twin_of(0);
    if constexpr (Backward) {
      Twin grad = lanes.load(out_grad);
      if (rows.row_scales != nullptr) {
        to_scale = grad * result;
        grad = grad * twin_of(scale);
      }
      Twin to_x = grad * slope;
      if (factor != nullptr) {
        Twin to_factor = grad * value;
        to_x = to_x * up;
        if constexpr (kAny) {
          to_x = {unless_beyond(input.a, to_x.a), unless_beyond(input.b, to_x.b)};
          to_factor = {unless_beyond(hn::Abs(given.a), to_factor.a),
                       unless_beyond(hn::Abs(given.b), to_factor.b)};
        }
        lanes.store(to_factor, factor_grad);
        if (rows.factor_grad_sums != nullptr) lanes.add_to(rows.factor_grad_sums, to_factor);
      }
      lanes.store(to_x, x_grad);
      if (rows.x_grad_sums != nullptr) lanes.add_to(rows.x_grad_sums, to_x);
      if (out == nullptr) return to_scale;
    }
    if (rows.row_scales != nullptr) result = result * twin_of(scale);
    lanes.store(result, out);
    return to_scale;
  }

  HWY_INLINE Vec unless_beyond(Vec input, Vec grad) const {
    return hn::IfThenZeroElse(input > splat(bound), grad);
  }

  template <class Function>
  HWY_INLINE void start(int64_t first, int64_t count, float* started) const {
    for (int64_t at = 0; at < count; at += kTwinLanes) {
      const WholeTwin<Layout> lanes{first + at};
      lanes.prefetch(x, rows.x.stride);
      const Twin input = lanes.load(x);
      store_twin({Function::template start<Layout::kIsNarrow>(input.a),
                  Function::template start<Layout::kIsNarrow>(input.b)},
                 started + at);
    }
  }

  /// A row from element `first` on. Returns the gradient of its scale.
  template <class Function, bool Backward>
  static HWY_NOINLINE float along(const ActivationRows& operands, int64_t index, int64_t first) {
    constexpr bool kAny = std::is_same_v<Function, AnyFunction>;
    constexpr int64_t kPiece = 512;
    const ActivationRows all = operands;  // No store can change a copy.
    const ActivationRow row(all, index);
    const int64_t rest = all.shape.cols % kTwinLanes;
    const int64_t end = all.shape.cols - rest;
    Twin to_scale = twin_of(0);
    for (; first < end; first += kPiece) {
      const int64_t count = std::min(kPiece, end - first);
      alignas(64) float started[kPiece];
      if constexpr (!kAny) row.start<Function>(first, count, started);
      for (int64_t at = 0; at < count; at += kTwinLanes) {
        const WholeTwin<Layout> lanes{first + at};
        if (row.factor != nullptr) lanes.prefetch(row.factor, all.factor.stride);
        if constexpr (Backward) lanes.prefetch(row.out_grad, all.out_grad.stride);
        if constexpr (!Backward) lanes.prefetch(row.out, all.out.stride);
        const Twin terms = row.work<Function, Backward>(lanes, started + at);
        if (Backward && all.row_scales != nullptr) to_scale = to_scale + terms;
      }
    }
    if (rest == 0) return sum_of(to_scale);
    if constexpr (kAny) {
      return sum_of(to_scale +
                    row.work<Function, Backward>(TailTwin<Layout>{{end}, rest}, nullptr));
    } else {
      return sum_of(to_scale) + along<AnyFunction, Backward>(operands, index, end);
    }
  }

  const ActivationRows& rows;
  const Code* x;
  const Code* factor;
  const Code* out_grad;
  Code* out;
  Code* x_grad;
  Code* factor_grad;
  float scale;
  float bound;
};

template <class Layout, bool Backward>
void activate_rows(const ActivationRows& rows) {
  using Row = ActivationRow<Layout>;
  auto* along = Row::template along<AnyFunction, Backward>;
  if (!rows.limits) {
    if (rows.kind == Activation::gelu_tanh) along = Row::template along<GeluTanh, Backward>;
    if (rows.kind == Activation::gelu_erf) along = Row::template along<GeluErf, Backward>;
    if (rows.kind == Activation::silu) along = Row::template along<Silu, Backward>;
    if (rows.kind == Activation::squared_relu) along = Row::template along<SquaredRelu, Backward>;
  }
  for (int64_t r = 0; r < rows.shape.rows; ++r) {
    const float to_scale = along(rows, r, 0);
    if (Backward && rows.row_scales != nullptr) rows.row_scales_grad[r] = to_scale;
  }
}
