#pragma once

#include "nn/context.h"

namespace bevatron {

/// dropout(words[tokens] + positions[pass.positions]). The words are split over the vocabulary.
class Embedding {
 public:
  /// `positions` is null unless they are learned.
  Embedding(const LayerContext& context, Param& words, Param* positions, double dropout)
      : context_(context), words_(words), positions_(positions), dropout_("embedding", dropout) {}

  Var operator()(const Pass& pass, const Tensor& tokens) const;

 private:
  const LayerContext& context_;
  Param& words_;
  Param* positions_;
  DropoutSite dropout_;
};

}  // namespace bevatron
