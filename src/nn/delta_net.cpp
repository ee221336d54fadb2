#include "nn/delta_net.h"

#include <array>
#include <cmath>
#include <memory>

#include "nn/context_parallel/context_split.h"
#include "nn/context_parallel/head_rows.h"
#include "nn/kv_cache.h"

namespace bevatron {
namespace {

/// It starts as PyTorch's Conv1d does.
ParamSpec conv_spec(const std::string& prefix, const DeltaNetConfig& config) {
  const double bound = 1 / std::sqrt(static_cast<double>(config.shape.conv_width));
  return {.segments = {{prefix + "query_conv.weight", config.key_width()},
                       {prefix + "key_conv.weight", config.key_width()},
                       {prefix + "value_conv.weight", config.value_width()}},
          .cols = config.shape.conv_width,
          .init = {.low = -bound, .high = bound},
          .split = Split::rows,
          .role = ParamRole::many_axes};
}

ParamSpec per_head_spec(const std::string& name, const DeltaNetConfig& config, const Init& init) {
  return {.segments = {{name, config.shape.value_heads}}, .init = init, .split = Split::rows};
}

}  // namespace

/// One pass between the two projections. It keeps their input, the heads' outputs and a state for
/// each span of tokens; the convolution, the norm and the gate are computed again.
class DeltaNet::Core {
 public:
  /// With a `trade`, it has that one's share of the heads.
  Core(const DeltaNet& layer, Tensor projected, Tensor offsets, const HeadTrade* trade = nullptr)
      : layer_(layer),
        backend_(layer.context_.backend),
        projected_(std::move(projected)),
        offsets_(std::move(offsets)),
        shares_(trade != nullptr ? trade->size() : 1),
        key_width_(layer.key_width_ / shares_),
        value_width_(layer.value_width_ / shares_),
        convolved_width_(2 * key_width_ + value_width_),
        conv_(backend_, layer.conv_, trade,
              {layer.key_width_, layer.key_width_, layer.value_width_}),
        log_rate_(backend_, layer.log_rate_, trade),
        alpha_bias_(backend_, layer.alpha_bias_, trade) {}

  Tensor forward(bool for_backward) {
    run_rule(for_backward);
    Tensor out = gate();
    if (layer_.config_.recompute_core) heads_ = marks_ = {};
    if (layer_.config_.recompute_core || !layer_.context_.keep_cheap_values)
      convolved_ = normed_ = {};
    return out;
  }

  /// Goes on from the tokens in `cache`, and leaves there what the next ones need.
  Tensor continue_from(KvCache& cache) {
    const Tensor all = projected_;
    const Tensor heads = backend_.empty_like(gate_part(all));
    for (int64_t first = 0; const CachedRun& run : cache.runs()) {
      projected_ = all.slice_rows(first, run.tokens);
      heads_ = heads.slice_rows(first, run.tokens);
      continue_run(cache, run);
      first += run.tokens;
    }
    projected_ = all;
    heads_ = heads;
    return gate();
  }

  Tensor gate() {
    const Tensor& heads = normed();
    Tensor out = backend_.empty_like(heads);
    backend_.run(Activate{Activation::silu, gate_part(projected_), out, heads});
    return out;
  }

  Tensor backward(const Tensor& out_grad) {
    Tensor grad = backend_.empty_like(projected_);
    Tensor heads_grad = backend_.empty_like(out_grad);
    backend_.run(ActivateBackward{Activation::silu, gate_part(projected_), out_grad,
                                  gate_part(grad), normed(), heads_grad});
    normed_ = {};
    layer_.norm_.backward(heads_, heads_grad, heads_grad);
    heads_ = {};

    if (!convolved_) convolved_ = convolve(conv_part(projected_), offsets_);
    const Tensor convolved_grad = backend_.empty_like(convolved_);
    const GradientSink log_rate_grad = log_rate_.gradient();
    const GradientSink alpha_bias_grad = alpha_bias_.gradient();
    backend_.run(DeltaRuleBackward{rule(), heads_grad, split(convolved_grad, grad), log_rate_grad,
                                   alpha_bias_grad});
    log_rate_.keep(log_rate_grad);
    alpha_bias_.keep(alpha_bias_grad);
    convolved_ = heads_grad = {};
    const GradientSink conv_grad = conv_.gradient();
    backend_.run(CausalConvBackward{conv_part(projected_), conv_.value(), offsets_, convolved_grad,
                                    conv_part(grad), conv_grad});
    conv_.keep(conv_grad);
    return grad;
  }

 private:
  void continue_run(KvCache& cache, const CachedRun& run) {
    const int64_t tokens = run.tokens;
    const int64_t earlier = layer_.config_.shape.conv_width - 1;
    const Tensor recent = cache.state(&layer_.conv_, {earlier, convolved_width_}, run);
    const Tensor inputs = backend_.empty(projected_.dtype(), {earlier + tokens, convolved_width_});
    backend_.run(Copy{recent, inputs.slice_rows(0, earlier)});
    backend_.run(Copy{conv_part(projected_), inputs.slice_rows(earlier, tokens)});
    backend_.run(Copy{inputs.slice_rows(tokens, earlier), recent});
    const std::array offsets{0, static_cast<int32_t>(inputs.rows())};
    convolved_ = convolve(inputs, upload(backend_, offsets)).slice_rows(earlier, tokens);

    DeltaRule op = rule();
    op.offsets = upload(backend_, std::array{0, run.tokens});
    op.states = cache.state(&layer_.log_rate_, {op.heads() * op.key_size, op.value_size()}, run);
    backend_.run(op);
  }

  Tensor conv_part(const Tensor& projected) const {
    return projected.slice_cols(0, convolved_width_);
  }
  Tensor gate_part(const Tensor& projected) const {
    return projected.slice_cols(convolved_width_, value_width_);
  }
  DeltaInputs split(const Tensor& convolved, const Tensor& projected) const {
    const int64_t keys = key_width_;
    const int64_t heads = layer_.heads_ / shares_;
    return {convolved.slice_cols(0, keys), convolved.slice_cols(keys, keys),
            convolved.slice_cols(2 * keys, value_width_),
            projected.slice_cols(projected.cols() - 2 * heads, heads),
            projected.slice_cols(projected.cols() - heads, heads)};
  }

  Tensor convolve(const Tensor& x, const Tensor& offsets) const {
    Tensor out = backend_.empty_like(x);
    backend_.run(CausalConv{x, conv_.value(), offsets, out});
    return out;
  }

  DeltaRule rule() const {
    return {.in = split(convolved_, projected_),
            .log_rate = log_rate_.value(),
            .alpha_bias = alpha_bias_.value(),
            .offsets = offsets_,
            .key_size = layer_.config_.shape.key_size,
            .out = heads_,
            .marks = marks_};
  }

  void run_rule(bool for_backward) {
    convolved_ = convolve(conv_part(projected_), offsets_);
    heads_ = backend_.empty_like(gate_part(projected_));
    if (for_backward) marks_ = backend_.empty(DType::f32, rule().marks_shape());
    backend_.run(rule());
  }

  const Tensor& normed() {
    if (normed_) return normed_;
    if (!heads_) run_rule(true);
    normed_ = backend_.empty_like(heads_);
    layer_.norm_.forward(heads_, normed_);
    return normed_;
  }

  const DeltaNet& layer_;
  Backend& backend_;
  Tensor projected_;
  Tensor offsets_;
  int64_t shares_;
  int64_t key_width_;
  int64_t value_width_;
  int64_t convolved_width_;
  HeadRows conv_;
  HeadRows log_rate_;
  HeadRows alpha_bias_;
  Tensor convolved_;  ///< Each of these four is absent while it is not held.
  Tensor heads_;
  Tensor marks_;
  Tensor normed_;
};

DeltaNet::DeltaNet(const LayerContext& context, const std::string& prefix,
                   const DeltaNetConfig& config)
    : context_(context),
      config_(config),
      key_width_(config.key_width() / context.tp.size()),
      value_width_(config.value_width() / context.tp.size()),
      heads_(config.shape.value_heads / context.tp.size()),
      input_(context, {prefix,
                       {{"query", config.key_width()},
                        {"key", config.key_width()},
                        {"value", config.value_width()},
                        {"gate", config.value_width()},
                        {"beta", config.shape.value_heads},
                        {"alpha", config.shape.value_heads}},
                       config.hidden,
                       false,
                       config.init_std}),
      conv_(context.params.declare(conv_spec(prefix, config))),
      log_rate_(context.params.declare(per_head_spec(prefix + "decay.weight", config,
                                                     {.low = 1, .high = 16, .logarithm = true}))),
      alpha_bias_(
          context.params.declare(per_head_spec(prefix + "decay.bias", config, {.constant = 1}))),
      norm_(context, prefix + "norm", config.shape.value_size, config.norm,
            Norm::Place::inside_region),
      output_(context,
              {prefix,
               {{"output", config.hidden}},
               config.value_width(),
               false,
               config.output_init_std},
              config.output_dropout) {
  require(config.shape.key_heads % context.tp.size() == 0, "key heads must divide among the ranks");
}

Var DeltaNet::mix(const Pass& pass, const Var& projected) const {
  if (pass.split) return mix_traded(pass, projected);
  const auto core = std::make_shared<Core>(*this, projected.value, pass.segment_offsets);
  if (pass.cache != nullptr) return {core->continue_from(*pass.cache)};
  Var y = pass.tape->track(core->forward(pass.tape->recording()));
  if (config_.recompute_output || !context_.keep_cheap_values)
    y.replay = [core] { return core->gate(); };
  pass.tape->record([this, core, x_grad = projected.grad, y_grad = y.grad] {
    x_grad.add(context_.backend, core->backward(y_grad.take()));
  });
  return y;
}

Var DeltaNet::mix_traded(const Pass& pass, const Var& projected) const {
  Backend& backend = context_.backend;
  const ContextSplit::Arrangement& traded = pass.split->arrangement(ContextExchange::a2a);
  const HeadTrade& trade = traded.trade.value();
  const auto core = std::make_shared<Core>(*this, trade.to_heads(parts_of(projected.value)),
                                           traded.segment_offsets, &trade);
  const Shape shape = projected.value.shape();
  const auto to_tokens = [this, &backend, &trade, shape](const Tensor& heads) {
    Tensor out = backend.empty(heads.dtype(), {shape.rows, value_width_});
    trade.to_tokens(heads, {out});
    return out;
  };
  Var y = pass.tape->track(to_tokens(core->forward(pass.tape->recording())));
  // A replay costs a trade too, so only recomputation asks for one.
  if (config_.recompute_output)
    y.replay = [core, to_tokens, split = pass.split] { return to_tokens(core->gate()); };
  pass.tape->record([this, &backend, &trade, core, shape, split = pass.split,
                     x_grad = projected.grad, y_grad = y.grad] {
    const Tensor traded_grad = core->backward(trade.to_heads({y_grad.take()}));
    const Tensor grad = backend.empty(traded_grad.dtype(), shape);
    trade.to_tokens(traded_grad, parts_of(grad));
    x_grad.add(backend, grad);
  });
  return y;
}

std::vector<Tensor> DeltaNet::parts_of(const Tensor& projected) const {
  std::vector<Tensor> parts;
  int64_t first = 0;
  for (const int64_t width : {key_width_, key_width_, value_width_, value_width_, heads_, heads_}) {
    parts.push_back(projected.slice_cols(first, width));
    first += width;
  }
  return parts;
}

}  // namespace bevatron
