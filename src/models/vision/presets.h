#pragma once

#include "models/vision/config.h"

namespace bevatron {

/// InternViT-6B, CLIP ViT-L/14 or SigLIP-400M as Megatron builds them, without a tile size.
TowerConfig standard_tower(TowerKind kind);

/// As --vision-model-type spells it.
std::string_view name_of(TowerKind kind);

}  // namespace bevatron
