#include "nn/query_key_norm.h"

#include <array>

#include "nn/norm.h"

namespace bevatron {
namespace {

/// The queries are part 0, and the keys part 1.
std::array<Tensor, 2> parts_of(const Tensor& both, int64_t query_width) {
  return {both.slice_cols(0, query_width), both.slice_cols(query_width, both.cols() - query_width)};
}

class NormOfEachHead final : public QueryKeyNorm {
 public:
  NormOfEachHead(const LayerContext& context, const std::string& prefix, int64_t head_size,
                 const QueryKeyNormConfig& config)
      : norms_{Norm(context, prefix + "query_norm", head_size, config.norm,
                    Norm::Place::inside_region, config.decays),
               Norm(context, prefix + "key_norm", head_size, config.norm,
                    Norm::Place::inside_region, config.decays)} {}

  Backward apply(const Tensor& x, const Tensor& out, int64_t query_width) const override {
    const auto inputs = parts_of(x, query_width);
    const auto outputs = parts_of(out, query_width);
    for (const size_t part : {0, 1}) norms_[part].forward(inputs[part], outputs[part]);
    return [this, inputs, query_width](const Tensor& grad) {
      const auto grads = parts_of(grad, query_width);
      for (const size_t part : {0, 1}) {
        norms_[part].backward(inputs[part], grads[part], grads[part]);
      }
    };
  }

 private:
  std::array<Norm, 2> norms_;
};

class NormWithoutGains final : public QueryKeyNorm {
 public:
  NormWithoutGains(Backend& backend, int64_t head_size, const NormOptions& options)
      : backend_(backend), head_size_(head_size), options_(options) {}

  Backward apply(const Tensor& x, const Tensor& out, int64_t /*query_width*/) const override {
    const Tensor ones = backend_.empty(x.dtype(), {head_size_});
    backend_.run(Fill{ones, 1});
    backend_.run(Normalize{.options = options_, .x = x, .gain = ones, .out = out});
    return [this, x, ones](const Tensor& grad) {
      backend_.run(NormBackward{
          .options = options_, .x = x, .gain = ones, .out_grad = grad, .x_grad = grad});
    };
  }

 private:
  Backend& backend_;
  int64_t head_size_;
  NormOptions options_;
};

/// Under tensor parallelism the ranks exchange two sums for each token.
class NormAcrossHeads final : public QueryKeyNorm {
 public:
  NormAcrossHeads(const LayerContext& context, const std::string& prefix, int64_t heads,
                  int64_t kv_groups, int64_t head_size, const QueryKeyNormConfig& config)
      : context_(context),
        epsilon_(config.norm.epsilon),
        decays_(config.decays),
        gains_{&declare_gain(prefix + "query_norm.weight", heads, head_size),
               &declare_gain(prefix + "key_norm.weight", kv_groups, head_size)} {}

  Backward apply(const Tensor& x, const Tensor& out, int64_t query_width) const override {
    const Parts inputs = parts_of(x, query_width);
    const Parts outputs = parts_of(out, query_width);
    const Tensor squares = sum_products(inputs, inputs, false);
    for (const int part : {0, 1}) {
      context_.backend.run(ChannelScale{.x = inputs[part],
                                        .gain = gains_[part]->value(),
                                        .norm = norm_of(squares, part),
                                        .out = outputs[part]});
    }
    return [this, inputs, squares, query_width](const Tensor& grad) {
      const Parts grads = parts_of(grad, query_width);
      const Tensor dots = sum_products(inputs, grads, true);
      for (const int part : {0, 1}) {
        context_.backend.run(ChannelScaleBackward{.x = inputs[part],
                                                  .gain = gains_[part]->value(),
                                                  .norm = norm_of(squares, part),
                                                  .out_grad = grads[part],
                                                  .dots = dots.slice_cols(part, 1),
                                                  .x_grad = grads[part],
                                                  .gain_grad = gains_[part]->gradient()});
      }
    };
  }

 private:
  using Parts = std::array<Tensor, 2>;

  Param& declare_gain(const std::string& name, int64_t heads, int64_t head_size) const {
    return context_.params.declare({.segments = {{name, heads * head_size}},
                                    .init = {.constant = 1},
                                    .split = Split::rows,
                                    .unit = head_size,
                                    .decays_as_vector = decays_});
  }

  RowNorm norm_of(const Tensor& squares, int part) const {
    return {squares.slice_cols(part, 1), gains_[part]->spec().segments.front().rows, epsilon_};
  }

  /// fp32 [tokens, 2]: the sums of a * b, or of a * b * gain, over all ranks' channels of each
  /// part.
  Tensor sum_products(const Parts& a, const Parts& b, bool with_gain) const {
    Tensor sums = context_.backend.empty(DType::f32, {a[0].rows(), 2});
    for (const int part : {0, 1}) {
      context_.backend.run(DotRows{a[part], b[part], with_gain ? gains_[part]->value() : Tensor(),
                                   sums.slice_cols(part, 1)});
    }
    context_.tp.group().all_reduce(sums, Reduction::sum, "the query-key norm's sum").wait();
    return sums;
  }

  const LayerContext& context_;
  double epsilon_;
  bool decays_;
  std::array<Param*, 2> gains_;
};

}  // namespace

std::unique_ptr<const QueryKeyNorm> make_query_key_norm(const LayerContext& context,
                                                        const std::string& prefix,
                                                        const QueryKeyNormConfig& config,
                                                        int64_t heads, int64_t kv_groups,
                                                        int64_t head_size) {
  if (config.gainless)
    return std::make_unique<NormWithoutGains>(context.backend, head_size, config.norm);
  if (!config.across_heads) {
    return std::make_unique<NormOfEachHead>(context, prefix, head_size, config);
  }
  return std::make_unique<NormAcrossHeads>(context, prefix, heads, kv_groups, head_size, config);
}

}  // namespace bevatron
