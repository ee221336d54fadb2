// Activation functions and their derivatives.

struct GeluTanh {
  static HWY_INLINE ValueAndSlope at(Vec x) {
    // (1 + tanh u) / 2 is sigmoid(2u).
    constexpr float kLinear = 2 * 0.7978845608F;
    constexpr float kCubic = kLinear * 0.044715F;
    const Vec square = x * x;
    const Vec gate = sigmoid(x * polynomial(square, {kLinear, kCubic}));
    const Vec value = x * gate;
    const Vec inner_slope = polynomial(square, {kLinear, 3 * kCubic});
    return {value, hn::MulAdd(value * (splat(1) - gate), inner_slope, gate)};
  }
};

struct GeluErf {
  static HWY_INLINE ValueAndSlope at(Vec x) {
    // Abramowitz and Stegun 26.2.17: the normal distribution's tail to 7.5e-8.
    const Vec density = splat(0.3989422804F) * exp(splat(-0.5F) * x * x);
    const Vec t = splat(1) / hn::MulAdd(hn::Abs(x), splat(0.2316419F), splat(1));
    const Vec tail =
        density * t *
        polynomial(t, {0.319381530F, -0.356563782F, 1.781477937F, -1.821255978F, 1.330274429F});
    const Vec gate = hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
    return {x * gate, hn::MulAdd(x, density, gate)};
  }
};

struct SquaredRelu {
  static HWY_INLINE ValueAndSlope at(Vec x) {
    const Vec positive = hn::IfThenZeroElse(x < splat(0), x);
    return {positive * positive, positive + positive};
  }
};

struct Silu {
  static HWY_INLINE ValueAndSlope at(Vec x) {
    const Vec gate = sigmoid(x);
    const Vec value = x * gate;
    return {value, hn::MulAdd(value, splat(1) - gate, gate)};
  }
};

struct QuickGelu {
  static HWY_INLINE ValueAndSlope at(Vec x) {
    constexpr float kSharpness = 1.702F;
    const Vec gate = sigmoid(x * splat(kSharpness));
    const Vec value = x * gate;
    return {value, hn::MulAdd(value * splat(kSharpness), splat(1) - gate, gate)};
  }
};

struct Relu {
  static HWY_INLINE ValueAndSlope at(Vec x) {
    return {hn::IfThenZeroElse(x < splat(0), x), hn::IfThenElseZero(x > splat(0), splat(1))};
  }
};

struct Sigmoid {
  static HWY_INLINE ValueAndSlope at(Vec x) {
    const Vec value = sigmoid(x);
    return {value, hn::NegMulAdd(value, value, value)};
  }
};

template <class Body>
HWY_INLINE void with_function(Activation kind, const Body& body) {
  switch (kind) {
    case Activation::gelu_tanh: return body(GeluTanh());
    case Activation::gelu_erf: return body(GeluErf());
    case Activation::squared_relu: return body(SquaredRelu());
    case Activation::quick_gelu: return body(QuickGelu());
    case Activation::relu: return body(Relu());
    case Activation::sigmoid: return body(Sigmoid());
    default: return body(Silu());
  }
}

void activation(Activation kind, const float* x, const float* factor, float* out, int64_t n) {
  with_function(kind, [=](auto function) BEVATRON_LANES {
    for_each_vector(n, [=](auto lanes) BEVATRON_LANES {
      const Vec value = function.at(lanes.load(x)).value;
      lanes.store(factor != nullptr ? value * lanes.load(factor) : value, out);
    });
  });
}

void activation_backward(Activation kind, const ActivationRowBackward& operands, int64_t n) {
  with_function(kind, [n, row = operands](auto function) BEVATRON_LANES {
    for_each_vector(n, [=](auto lanes) BEVATRON_LANES {
      const ValueAndSlope f = function.at(lanes.load(row.x));
      const Vec grad = lanes.load(row.out_grad);
      if (row.factor == nullptr) return lanes.store(grad * f.slope, row.x_grad);
      lanes.store(grad * lanes.load(row.factor) * f.slope, row.x_grad);
      lanes.store(grad * f.value, row.factor_grad);
    });
  });
}
