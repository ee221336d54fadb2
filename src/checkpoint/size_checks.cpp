#include "checkpoint/settings.h"
#include "models/options.h"
#include "models/vision/presets.h"

namespace bevatron {
namespace {

auto size_check(const Path& origin) {
  return [&origin](std::string_view what, int64_t size, int64_t most) {
    if (size >= 1 && size <= most) return;
    fail("{}: the {} is {}, but it must be from 1 to {}", origin.string(), what, size, most);
  };
}

}  // namespace

void check_model_sizes(const ModelSpec& model, const Path& origin) {
  const auto check = size_check(origin);
  check("number of layers", model.layers, kMaxStoredLayers);
  check("hidden size", model.hidden, 1 << 20);
  check("MLP width", model.ffn_hidden, 1 << 24);
  check("number of heads", model.heads, 1 << 12);
  check("number of key-value heads", model.kv_groups, model.heads);
  check("head size", model.head_size, 1 << 14);
  check("vocabulary size", model.vocab_size, 1 << 26);
  check("vocabulary's multiple", model.vocab_multiple, 1 << 26);
  check("number of positions", model.max_positions, 1 << 28);
  if (const auto& retro = model.retro) {
    check("chunk length", retro->chunk_length, 1 << 20);
    check("number of neighbours", retro->neighbours, 1 << 8);
    check("number of chunks in a neighbour", retro->retrieved_chunks, 1 << 6);
    check("number of encoder layers", retro->encoder_layers, 1 << 10);
  }
  if (model.attention_window != 0) check("window", model.attention_window, 1 << 28);
  if (!model.delta_net_layers.empty()) {
    check("number of DeltaNet's key heads", model.delta_net.key_heads, 1 << 12);
    check("number of DeltaNet's value heads", model.delta_net.value_heads, 1 << 12);
    check("size of DeltaNet's keys", model.delta_net.key_size, 1 << 14);
    check("size of DeltaNet's values", model.delta_net.value_size, 1 << 14);
    check("width of DeltaNet's convolution", model.delta_net.conv_width, 1 << 8);
  }
  for (const std::string& fault : option_faults(model)) fail("{}: {}", origin.string(), fault);
  if (model.heads % model.kv_groups != 0) {
    fail("{}: {} heads cannot share {} key-value heads evenly", origin.string(), model.heads,
         model.kv_groups);
  }
  if (model.vision) check_vision_sizes(*model.vision, origin);
}

void check_vision_sizes(const VisionConfig& vision, const Path& origin) {
  const auto check = size_check(origin);
  const TowerConfig& tower = vision.tower;
  check("tower's number of layers", tower.layers, 1 << 12);
  check("tower's hidden size", tower.hidden, 1 << 18);
  check("tower's MLP width", tower.ffn_hidden, 1 << 20);
  check("tower's number of heads", tower.heads, 1 << 12);
  check("tower's head size", tower.head_size, 1 << 14);
  check("tile's height", tower.tile_height, 1 << 13);
  check("tile's width", tower.tile_width, 1 << 13);
  check("patch size", tower.patch, 1 << 10);
  check("number of patches in a tile", tower.patches(), kMaxPatchesPerTile);
  if (tower.feature_layer != 0) check("tower's feature layer", tower.feature_layer, tower.layers);
  if (vision.projector.width != 0) check("projector's width", vision.projector.width, 1 << 20);
  if (vision.pixel_shuffle && (tower.patch_rows() % 2 != 0 || tower.patch_cols() % 2 != 0)) {
    fail("{}: a pixel shuffle cannot join a tile's {} x {} patches in fours", origin.string(),
         tower.patch_rows(), tower.patch_cols());
  }
}

}  // namespace bevatron
