#include "nn/delta_net.h"

#include <array>
#include <cmath>
#include <memory>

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
          .split = Split::rows};
}

ParamSpec per_head_spec(const std::string& name, const DeltaNetConfig& config, const Init& init) {
  return {.segments = {{name, config.shape.value_heads}}, .init = init, .split = Split::rows};
}

}  // namespace

/// One pass between the two projections. It keeps their input, the heads' outputs and a state for
/// each span of tokens; the convolution, the norm and the gate are computed again.
class DeltaNet::Core {
 public:
  Core(const DeltaNet& layer, const Pass& pass, Tensor projected)
      : layer_(layer),
        backend_(layer.context_.backend),
        projected_(std::move(projected)),
        offsets_(pass.segment_offsets),
        convolved_width_(2 * layer.key_width_ + layer.value_width_) {}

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
    const int64_t tokens = projected_.rows();
    const int64_t earlier = layer_.config_.shape.conv_width - 1;
    const Tensor recent = cache.state(&layer_.conv_, {earlier, convolved_width_});
    const Tensor inputs = backend_.empty(projected_.dtype(), {earlier + tokens, convolved_width_});
    backend_.run(Copy{recent, inputs.slice_rows(0, earlier)});
    backend_.run(Copy{conv_part(projected_), inputs.slice_rows(earlier, tokens)});
    backend_.run(Copy{inputs.slice_rows(tokens, earlier), recent});
    const std::array offsets{0, static_cast<int32_t>(inputs.rows())};
    convolved_ = convolve(inputs, upload(backend_, offsets)).slice_rows(earlier, tokens);

    heads_ = backend_.empty_like(gate_part(projected_));
    DeltaRule op = rule();
    op.states = cache.state(&layer_.log_rate_, {op.heads() * op.key_size, op.value_size()});
    backend_.run(op);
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
    layer_.norm_.backward(heads_, heads_grad, {}, heads_grad);
    heads_ = {};

    if (!convolved_) convolved_ = convolve(conv_part(projected_), offsets_);
    const Tensor convolved_grad = backend_.empty_like(convolved_);
    backend_.run(DeltaRuleBackward{rule(), heads_grad, split(convolved_grad, grad),
                                   layer_.log_rate_.gradient(), layer_.alpha_bias_.gradient()});
    convolved_ = heads_grad = {};
    backend_.run(CausalConvBackward{conv_part(projected_), layer_.conv_.value(), offsets_,
                                    convolved_grad, conv_part(grad), layer_.conv_.gradient()});
    return grad;
  }

 private:
  Tensor conv_part(const Tensor& projected) const {
    return projected.slice_cols(0, convolved_width_);
  }
  Tensor gate_part(const Tensor& projected) const {
    return projected.slice_cols(convolved_width_, layer_.value_width_);
  }
  DeltaInputs split(const Tensor& convolved, const Tensor& projected) const {
    const int64_t keys = layer_.key_width_;
    const int64_t heads = layer_.heads_;
    return {convolved.slice_cols(0, keys), convolved.slice_cols(keys, keys),
            convolved.slice_cols(2 * keys, layer_.value_width_),
            projected.slice_cols(projected.cols() - 2 * heads, heads),
            projected.slice_cols(projected.cols() - heads, heads)};
  }

  Tensor convolve(const Tensor& x, const Tensor& offsets) const {
    Tensor out = backend_.empty_like(x);
    backend_.run(CausalConv{x, layer_.conv_.value(), offsets, out});
    return out;
  }

  DeltaRule rule() const {
    return {.in = split(convolved_, projected_),
            .log_rate = layer_.log_rate_.value(),
            .alpha_bias = layer_.alpha_bias_.value(),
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
  int64_t convolved_width_;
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
  const auto core = std::make_shared<Core>(*this, pass, projected.value);
  if (pass.cache != nullptr) return {core->continue_from(*pass.cache)};
  Var y = pass.tape->track(core->forward(pass.tape->recording()));
  if (config_.recompute_core || !context_.keep_cheap_values)
    y.replay = [core] { return core->gate(); };
  pass.tape->record([this, core, x_grad = projected.grad, y_grad = y.grad] {
    x_grad.add(context_.backend, core->backward(y_grad.take()));
  });
  return y;
}

}  // namespace bevatron
