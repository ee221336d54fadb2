#pragma once

#include <string>

#include "nn/self_attention.h"

namespace bevatron {

/// Unmasked attention from one set of tokens to another, with a key and a value for every head and
/// no rotation. Of its configuration, the groups and the rotary and causal settings are not used.
class CrossAttention {
 public:
  CrossAttention(const LayerContext& context, const std::string& prefix,
                 const AttentionConfig& config);

  /// [source tokens, keys | values] of this rank's heads.
  Var keys_and_values(const Pass& pass, const Var& source) const {
    return key_value_(pass, source);
  }

  /// dropout(output(attention)), where segment s of `pass` sees the rows of `key_value` from
  /// key_offsets[s] up to key_offsets[s + 1].
  Branch operator()(const Pass& pass, const Var& x, const Var& key_value,
                    const Tensor& key_offsets) const {
    return {output_, pass, attend(pass, query_(pass, x), key_value, key_offsets)};
  }

 private:
  Var attend(const Pass& pass, const Var& query, const Var& key_value,
             const Tensor& key_offsets) const;

  const LayerContext& context_;
  AttentionConfig config_;
  ColumnParallelLinear query_;
  ColumnParallelLinear key_value_;
  DropoutSite dropout_;
  RowParallelLinear output_;
};

}  // namespace bevatron
