#include "models/vision/presets.h"

#include <array>

namespace bevatron {
namespace {

// In the order of TowerKind.
constexpr std::array kNames{"internvit", "clip", "siglip"};
constexpr std::array kTowers{
    TowerConfig{.kind = TowerKind::internvit,
                .layers = 45,
                .hidden = 3200,
                .ffn_hidden = 12800,
                .heads = 25,
                .head_size = 128,
                .norm = {NormKind::rms, 1e-6},
                .qkv_bias = false,
                .qk_norm = true,
                .layer_scale = true},
    TowerConfig{.kind = TowerKind::clip,
                .layers = 24,
                .hidden = 1024,
                .ffn_hidden = 4096,
                .heads = 16,
                .head_size = 64,
                .norm = {NormKind::layer, 1e-5},
                .activation = Activation::quick_gelu,
                .patch_bias = false,
                .input_norm = true},
    TowerConfig{.kind = TowerKind::siglip,
                .layers = 27,
                .hidden = 1152,
                .ffn_hidden = 4304,
                .heads = 16,
                .head_size = 72,
                .norm = {NormKind::layer, 1e-6},
                .activation = Activation::gelu_tanh,
                .class_token = false,
                .final_norm = true},
};

}  // namespace

TowerConfig standard_tower(TowerKind kind) { return kTowers.at(static_cast<size_t>(kind)); }

std::string_view name_of(TowerKind kind) { return kNames.at(static_cast<size_t>(kind)); }

}  // namespace bevatron
