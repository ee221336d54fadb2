#pragma once

#include <optional>
#include <string>
#include <string_view>

// The keys of Megatron's tensors, which differ between its versions and kinds of layers.

namespace bevatron::megatron {

inline constexpr std::string_view kLayerPrefix = "decoder.layers.";
/// Retro's encoder lies within the first layer that has cross-attention.
inline constexpr std::string_view kEncoderPrefix = "cross_attention.encoder.layers.";
inline constexpr std::string_view kEmbeddingName = "embedding.word_embeddings.weight";
inline constexpr std::string_view kOutputName = "output_layer.weight";
inline constexpr std::string_view kExpertsModule = "mlp.experts.";
/// The expert's number on its rank follows.
inline constexpr std::string_view kExpertPrefix = "mlp.experts.local_experts.";
inline constexpr std::string_view kMtpPrefix = "mtp.layers.";
/// The layer in a module of multi-token prediction, in Megatron 0.16 and in later versions.
inline constexpr std::string_view kMtpLayer = "transformer_layer.";
inline constexpr std::string_view kNewerMtpLayer = "mtp_model_layer.";

/// One name for all the forms of a key, with nested dicts joined by dots. In a dense layer it is
/// Transformer Engine's. Keys that are not known stay as they are.
std::string core_name(std::string_view key);

/// What versions after 0.16 call the key, if they have renamed it.
std::optional<std::string> newer_name(std::string_view key);

/// Whether nothing is lost without the key.
bool is_dispensable(std::string_view key);

inline bool is_of_experts(std::string_view key) { return key.find(kExpertsModule) != key.npos; }

}  // namespace bevatron::megatron
