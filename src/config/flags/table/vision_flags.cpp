#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

using namespace takes;
using enum Command;

constexpr FlagSpec kVisionModel[] = {
    flag("--vision-model-type", choice("internvit|clip|siglip"),
         "Makes it an image model, with this tower.")
        .by_default("clip"),
    flag("--language-model-type",
         choice("qwen2.0_72B|qwen2.5_7B|yi-34b|mistral_7b|llama3_8b|llama3.1_8b|llama3.2_1b"),
         "Makes it an image model, and sets the projector, SwiGLU, the biases and the MLP's "
         "width. A --ffn-hidden-size that comes after it wins."),
    flag("--img-h", integer(1, 1 << 13), "Height of a tile, in pixels.").by_default("224"),
    flag("--img-w", integer(1, 1 << 13), "Width of a tile, in pixels.").by_default("224"),
    flag("--patch-dim", integer(1, 1 << 10), "Side of a patch, in pixels.").by_default("16"),
    toggle("--disable-vision-class-token", "Drop the class token from the tower's output."),
    toggle("--pixel-shuffle", "Join each 2 x 2 patches into one embedding."),
    flag("--vision-num-layers", integer(1, 4096), "The tower's layers; by default its type's."),
    flag("--vision-hidden-size", integer(1, 1 << 18), "The tower's width; by default its type's."),
    flag("--vision-ffn-hidden-size", integer(1, 1 << 20),
         "Width inside the tower's MLP; by default its type's, or 4 x --vision-hidden-size."),
    flag("--vision-num-attention-heads", integer(1, 4096),
         "The tower's heads; by default its type's."),
    flag("--vision-kv-channels", integer(1, 1 << 14),
         "Width of one of the tower's heads; by default its width / heads."),
    flag("--vision-feature-layer", integer(1, 4096),
         "Take the tower's output after N layers, with no final norm."),
    flag("--projector-hidden-size", integer(1, 1 << 20),
         "Width inside the projector; by default that of --language-model-type, or else "
         "--hidden-size."),
};

constexpr FlagSpec kTraining[] = {
    toggle("--freeze-ViT", "Do not train the tower."),
    toggle("--freeze-LM", "Do not train the language model."),
    toggle("--allow-missing-vision-projection-checkpoint",
           "Start with a random projector if the checkpoint has none."),
    toggle("--recompute-vision", "Compute the tower's layers again in the backward pass."),
};

constexpr FlagSpec kTools[] = {
    flag("--image", path("FILE...").list(),
         "Images to ask about. Each goes where the prompt says <image>, or else before it.")
        .used_by({generate, chat}),
    flag("--vision-tower", path("DIR"),
         "Join this CLIP, SigLIP or InternViT, or the tower of this image model, to the language "
         "model of --load.")
        .used_by({convert}),
};

constexpr FlagGroup kVisionGroups[] = {
    {"Image models", {train, batches, eval, generate, inspect}, kVisionModel},
    {"Image models", {train}, kTraining},
    {"Image models", {}, kTools},
};

}  // namespace

std::span<const FlagGroup> vision_flags() { return kVisionGroups; }

}  // namespace bevatron
