#pragma once

#include <optional>
#include <span>

#include "nn/context.h"

namespace bevatron {

struct EmbeddingConfig {
  double dropout = 0;
  double multiplier = 1;
  std::optional<int64_t> untrained_id;  ///< Looking it up gives its row no gradient.
};

/// dropout(multiplier * words[tokens] + positions[pass.positions]). The words are split over the
/// vocabulary.
class Embedding {
 public:
  /// `positions` is null unless they are learned.
  Embedding(const LayerContext& context, Param& words, Param* positions,
            const EmbeddingConfig& config)
      : context_(context),
        words_(words),
        positions_(positions),
        config_(config),
        dropout_("embedding", config.dropout) {}

  Var operator()(const Pass& pass, std::span<const int32_t> tokens) const;

 private:
  /// The ids whose rows get the tokens' gradients; `uploaded` holds `tokens`.
  Tensor trained_ids(std::span<const int32_t> tokens, const Tensor& uploaded) const;

  const LayerContext& context_;
  Param& words_;
  Param* positions_;
  EmbeddingConfig config_;
  DropoutSite dropout_;
};

}  // namespace bevatron
