#pragma once

#include <optional>
#include <string>

#include "nn/norm.h"
#include "nn/self_attention.h"

namespace bevatron {

/// What latent attention needs besides an AttentionConfig, whose groups, gate, sinks and norms it
/// has no use for.
struct LatentConfig {
  LatentShape shape;
  NormOptions norm;
  bool recompute_expansion = false;  ///< Keep the latents, and not what the heads read.

  /// For each token of a forward pass over `keys` tokens.
  int64_t multiplications(const AttentionConfig& attention, int64_t keys) const;
};

/// The attention branch whose keys and values are products of one narrow latent for each token.
/// A head's key ends in rotary channels that bypass the latent, and that all heads share.
/// Every rank computes the latents, and then an equal share of the heads.
class LatentAttention {
 public:
  LatentAttention(const LayerContext& context, const std::string& prefix,
                  const AttentionConfig& attention, const LatentConfig& latent);

  Branch operator()(const Pass& pass, const Var& x) const;

 private:
  /// What the heads read. Their keys and values are laid out only while an op needs them.
  struct Core {
    AttentionCore attention;  ///< Without keys and values.
    Tensor expanded;          ///< [keys, heads * (plain key; value)]
    Tensor rotary_key;        ///< [keys, rotary_size], turned.
    /// If set, the queries and `expanded` have been dropped, and this brings them back.
    std::function<void(Core&)> restore;
  };

  /// What the queries are a product of.
  Var query_latent_of(const Pass& pass, Var x) const;
  /// The normed latent, and the rotary key, not yet turned.
  std::pair<Var, Var> latent_and_key_of(const Pass& pass, const Var& x) const;

  Var attend(const Pass& pass, const Var& queries, const Var& query_latent, const Var& latent,
             const Var& rotary_key) const;
  void drop_expansion(const Pass& pass, Core& core, const Var& query_latent,
                      const Var& latent) const;
  Tensor attend_to_cache(const Pass& pass, const Tensor& queries, const Tensor& latent,
                         const Tensor& rotary_key) const;
  /// The matrix of key_value_up_, with its adapter.
  Tensor up_matrices(const Pass& pass) const;

  Attention describe(const Pass& pass, const Tensor& queries) const;
  void lay_out_keys(Core& core) const;
  /// [tokens, heads * value_size]
  Tensor heads_of(Core& core) const;

  RotaryAngles angles_of(const Pass& pass) const;
  /// Turns the last rotary_size channels of each run of `head_size` columns.
  void rotate(const RotaryAngles& angles, const Tensor& x, int64_t head_size, bool inverse) const;
  /// [tokens, heads * size] as [tokens * heads, size].
  Tensor by_head(const Tensor& x) const;
  /// Each head cut to `size` channels, or filled up with zeros. It may be `x` itself.
  Tensor resized(const Tensor& x, int64_t size) const;

  const LayerContext& context_;
  AttentionConfig config_;
  LatentShape shape_;
  bool recompute_expansion_;
  int64_t heads_;  ///< This rank's.
  /// The Attention op has one size for keys and values, so the narrower are padded to this.
  int64_t padded_size_;
  std::optional<ReplicatedLinear> query_down_;
  std::optional<Norm> query_norm_;
  ColumnParallelLinear query_up_;
  ReplicatedLinear key_value_down_;
  std::optional<Norm> key_value_norm_;
  ColumnParallelLinear key_value_up_;
  DropoutSite dropout_;
  RowParallelLinear output_;
};

}  // namespace bevatron
