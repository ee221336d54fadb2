#include "retrieval/embed/bert_embedder.h"

#include <algorithm>
#include <deque>

#include "nn/embedding.h"
#include "nn/mlp.h"
#include "nn/norm.h"
#include "nn/self_attention.h"
#include "retrieval/embed/wordpiece.h"

namespace bevatron::retrieval {
namespace {

/// Enough for efficient products, and few enough for a CPU's caches.
constexpr int64_t kHostPassTokens = 1024;
constexpr int64_t kDevicePassTokens = 32768;

/// Texts end to end, with no padding.
struct PackedTexts {
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> offsets{0};

  void add(const std::vector<int32_t>& ids) {
    tokens.insert(tokens.end(), ids.begin(), ids.end());
    for (int32_t place = 0; place < std::ssize(ids); ++place) positions.push_back(place);
    offsets.push_back(static_cast<int32_t>(tokens.size()));
  }
};

/// Unlike a decoder's block, it normalises after each residual sum.
class BertBlock {
 public:
  BertBlock(const LayerContext& context, const std::string& prefix, const BertConfig& config)
      : attention_(context, prefix + "attention.",
                   {.hidden = config.hidden,
                    .heads = config.heads,
                    .kv_groups = config.heads,
                    .head_size = config.hidden / config.heads,
                    .causal = false}),
        attention_norm_(context, prefix + "attention_norm", config.hidden,
                        {.epsilon = config.norm_epsilon}),
        mlp_(context, prefix + "mlp.",
             {.hidden = config.hidden, .width = config.mlp_width, .activation = config.activation}),
        mlp_norm_(context, prefix + "mlp_norm", config.hidden, {.epsilon = config.norm_epsilon}) {}

  Var operator()(const Pass& pass, const Var& x) const {
    const Var attended{attention_norm_(pass, x + attention_(pass, x)).value};
    return {mlp_norm_(pass, attended + mlp_(pass, attended)).value};
  }

 private:
  SelfAttention attention_;
  Norm attention_norm_;
  Mlp mlp_;
  Norm mlp_norm_;
};

class BertEmbedder final : public Embedder {
 public:
  BertEmbedder(const BertFolder& folder, int64_t max_length, Backend& backend)
      : config_(folder.config()),
        max_length_(std::min(max_length, config_.max_positions)),
        tokenizer_(folder.path()),
        params_(backend, {.freezes = [](std::string_view) { return true; }}),
        context_{backend, params_, TensorParallel(backend, *alone_, false)},
        embedding_(context_, table("words", config_.vocab_size),
                   &table("positions", config_.max_positions), {}),
        types_(config_.token_types > 0 ? &table("types", config_.token_types) : nullptr),
        embedding_norm_(context_, "embedding_norm", config_.hidden,
                        {.epsilon = config_.norm_epsilon}) {
    if (tokenizer_.id_limit() > config_.vocab_size) {
      fail("the tokenizer in {} has {} ids, but its model only {}", folder.path().string(),
           tokenizer_.id_limit(), config_.vocab_size);
    }
    for (int64_t layer = 0; layer < config_.layers; ++layer) {
      blocks_.emplace_back(context_, fmt::format("layers.{}.", layer), config_);
    }
    params_.allocate();
    for (const TensorPiece& piece : params_.frozen_pieces()) {
      const Tensor staging = backend.staging_for(piece.values);
      folder.read(piece.name, staging);
      backend.from_host(staging, piece.values);
    }
  }

  Tensor embed(std::span<const std::string> texts) override {
    const int64_t limit = context_.backend.async() != nullptr ? kDevicePassTokens : kHostPassTokens;
    Tensor vectors = Tensor::on_host(DType::f32, {std::ssize(texts), config_.hidden});
    for (int64_t next = 0; next < vectors.rows();) {
      const int64_t first = next;
      PackedTexts packed;
      while (next < vectors.rows() && std::ssize(packed.tokens) < limit) {
        packed.add(tokenizer_.encode(texts[next++], max_length_));
      }
      const Tensor states = context_.backend.to_host(encode(packed));
      for (int64_t text = 0; text < next - first; ++text) {
        const int32_t start = packed.offsets[text];
        pool(states.slice_rows(start, packed.offsets[text + 1] - start),
             {vectors.data<float>(first + text), static_cast<size_t>(config_.hidden)});
      }
    }
    return vectors;
  }

 private:
  Param& table(std::string_view name, int64_t rows) {
    return params_.declare(
        {.segments = {{fmt::format("embedding.{}.weight", name), rows}}, .cols = config_.hidden});
  }

  /// The last states, [tokens, hidden].
  Tensor encode(const PackedTexts& packed) const {
    Backend& backend = context_.backend;
    Tape tape(false);
    const Pass pass{.tape = &tape,
                    .positions = upload(backend, packed.positions),
                    .segment_offsets = upload(backend, packed.offsets)};
    Var x = embedding_(pass, packed.tokens);
    if (types_ != nullptr) {  // Every token is of the first type.
      backend.run(DropoutAdd{
          .x = x.value, .bias = types_->value().slice_rows(0, 1).flatten(), .out = x.value});
    }
    x = embedding_norm_(pass, x);
    for (const BertBlock& block : blocks_) x = block(pass, x);
    return x.value;
  }

  void pool(Tensor states, std::span<float> vector) const {
    if (config_.pooling == Pooling::cls) states = states.slice_rows(0, 1);
    if (config_.pooling == Pooling::words && states.rows() > 2) {
      states = states.slice_rows(1, states.rows() - 2);
    }
    std::ranges::fill(vector, 0);
    for (int64_t row = 0; row < states.rows(); ++row) {
      std::transform(vector.begin(), vector.end(), states.data<float>(row), vector.begin(),
                     std::plus{});
    }
    for (float& value : vector) value /= static_cast<float>(states.rows());
    if (config_.unit_length) scale_to_unit_length(vector);
  }

  BertConfig config_;
  int64_t max_length_;
  WordPiece tokenizer_;
  std::unique_ptr<Communicator> alone_ = make_lone_communicator();
  ParamStore params_;
  LayerContext context_;
  Embedding embedding_;
  const Param* types_;
  Norm embedding_norm_;
  std::deque<BertBlock> blocks_;
};

}  // namespace

std::unique_ptr<Embedder> make_bert_embedder(const BertFolder& folder, int64_t max_length,
                                             Backend& backend) {
  return std::make_unique<BertEmbedder>(folder, max_length, backend);
}

}  // namespace bevatron::retrieval
