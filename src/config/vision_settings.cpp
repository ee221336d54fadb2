#include "config/vision_settings.h"

#include <ranges>

#include "config/flags/flag_table.h"
#include "models/vision/presets.h"

namespace bevatron {
namespace {

constexpr std::string_view kTowerType = "--vision-model-type";
constexpr std::string_view kLanguageType = "--language-model-type";
constexpr std::string_view kFfn = "--ffn-hidden-size";
constexpr std::string_view kProjectorWidth = "--projector-hidden-size";
constexpr std::string_view kAllowMissing = "--allow-missing-vision-projection-checkpoint";

void refuse_without_tower(const Flags& flags, std::initializer_list<std::string_view> names,
                          Findings& findings) {
  if (flags.is_faulty(kTowerType) || flags.is_faulty(kLanguageType)) return;
  for (const std::string_view name : names) {
    if (!flags.has(name)) continue;
    findings.problem("{} is for image models; add {}, or remove it", name, kTowerType);
  }
}

struct SizeFlag {
  std::string_view name;
  int64_t TowerConfig::* field;
};

constexpr SizeFlag kSizeFlags[] = {
    {"--img-h", &TowerConfig::tile_height},
    {"--img-w", &TowerConfig::tile_width},
    {"--patch-dim", &TowerConfig::patch},
    {"--vision-num-layers", &TowerConfig::layers},
    {"--vision-hidden-size", &TowerConfig::hidden},
    {"--vision-ffn-hidden-size", &TowerConfig::ffn_hidden},
    {"--vision-num-attention-heads", &TowerConfig::heads},
    {"--vision-kv-channels", &TowerConfig::head_size},
};

TowerConfig new_tower(const Flags& flags, Findings& findings) {
  TowerConfig tower = standard_tower(flags.choice<TowerKind>(kTowerType));
  if (const auto hidden = flags.integer("--vision-hidden-size"); hidden && hidden != tower.hidden) {
    tower.ffn_hidden = 4 * *hidden;
  }
  for (const auto& [name, field] : kSizeFlags) {
    tower.*field = flags.integer(name).value_or(tower.*field);
  }
  if (tower.tile_height % tower.patch != 0 || tower.tile_width % tower.patch != 0) {
    findings.problem("--img-h {} and --img-w {} must both be multiples of --patch-dim {}",
                     tower.tile_height, tower.tile_width, tower.patch);
    tower.tile_height = tower.tile_width = 2 * tower.patch;
  }
  if (flags.has("--vision-kv-channels")) return tower;
  if (tower.hidden % tower.heads == 0) {
    tower.head_size = tower.hidden / tower.heads;
  } else {
    findings.problem(
        "--vision-hidden-size {} is not a multiple of --vision-num-attention-heads {}; change one, "
        "or give --vision-kv-channels",
        tower.hidden, tower.heads);
  }
  return tower;
}

void check_against_saved(const VisionConfig& vision, const Flags& flags, const Path& folder,
                         Findings& findings) {
  const auto conflict = [&](std::string_view flag, const auto& wanted, const auto& saved) {
    findings.problem("{} asks for {}, but {} has {}, so its weights do not fit; remove the flag",
                     flag, wanted, folder.string(), saved);
  };
  const TowerConfig& tower = vision.tower;
  if (flags.has(kTowerType) && flags.choice<TowerKind>(kTowerType) != tower.kind) {
    conflict(kTowerType, flags.text(kTowerType), name_of(tower.kind));
  }
  for (const auto& [name, field] : kSizeFlags) {
    if (flags.has(name) && flags.integer(name) != tower.*field) {
      conflict(name, *flags.integer(name), tower.*field);
    }
  }
  if (!vision.has_projector()) return;
  if (flags.has("--pixel-shuffle") && !vision.pixel_shuffle) {
    conflict("--pixel-shuffle", "embeddings of four patches", "embeddings of one");
  }
  if (flags.has(kProjectorWidth) && flags.integer(kProjectorWidth) != vision.projector.width) {
    conflict(kProjectorWidth, *flags.integer(kProjectorWidth), vision.projector.width);
  }
}

/// Leaves harmless values where it finds a problem.
void check_geometry(VisionConfig& vision, Findings& findings) {
  const TowerConfig& tower = vision.tower;
  if (tower.patches() > kMaxPatchesPerTile) {
    findings.problem("a tile would have {} patches, and the most is {}; raise --patch-dim",
                     tower.patches(), kMaxPatchesPerTile);
  }
  if (tower.feature_layer > tower.layers) {
    findings.problem("--vision-feature-layer {} is above the tower's {} layers",
                     tower.feature_layer, tower.layers);
  }
  if (!vision.pixel_shuffle) return;
  if (tower.patch_rows() % 2 != 0 || tower.patch_cols() % 2 != 0) {
    findings.problem(
        "--pixel-shuffle joins 2 x 2 patches, but a tile has {} x {}; change --img-h, --img-w or "
        "--patch-dim",
        tower.patch_rows(), tower.patch_cols());
    vision.pixel_shuffle = false;
  } else if (tower.class_token && !vision.drop_class_token) {
    findings.problem(
        "--pixel-shuffle has no place for the class token; add --disable-vision-class-token");
  }
}

ProjectorConfig new_projector(const ModelSpec& model, const Flags& flags) {
  ProjectorConfig projector = flags.has(kLanguageType)
                                  ? language_model_type(flags.text(kLanguageType)).projector(model)
                                  : plain_projector(model);
  projector.width = flags.integer(kProjectorWidth).value_or(projector.width);
  return projector;
}

/// Says which parts the checkpoint cannot supply, or refuses to make them up.
void check_missing_parts(const Flags& flags, const CheckpointInfo& saved, Findings& findings) {
  const std::string folder = saved.folder.string();
  const bool has_tower = saved.model.vision.has_value();
  if (flags.command() == Command::eval || generates_text(flags.command())) {
    findings.problem("{} has no {}, so it cannot read images until it is trained on them", folder,
                     has_tower ? "projector" : "vision tower");
  } else if (!has_tower) {
    findings.problem(
        "{} has no vision tower, and a random one sees nothing; join a trained one to it with "
        "`bevatron convert --vision-tower DIR`, and then add {}",
        folder, kAllowMissing);
  } else if (!flags.has(kAllowMissing)) {
    findings.problem("{} has no projector; add {} to start with random weights there", folder,
                     kAllowMissing);
  } else {
    findings.note("{} has no projector, so it starts from random weights", folder);
  }
}

}  // namespace

bool is_image_model(const Flags& flags, const CheckpointInfo* saved) {
  return (saved != nullptr && saved->model.vision) || flags.has(kTowerType) ||
         flags.has(kLanguageType);
}

std::optional<VisionConfig> read_tower(const Flags& flags, const CheckpointInfo* saved,
                                       Findings& findings) {
  VisionConfig vision;
  if (saved != nullptr && saved->model.vision) {
    vision = *saved->model.vision;
    check_against_saved(vision, flags, saved->folder, findings);
  } else if (is_image_model(flags, saved)) {
    vision.tower = new_tower(flags, findings);
  } else {
    // Megatron's parser has these three for every model.
    findings.idle_without(kTowerType, {"--img-h", "--img-w", "--patch-dim"});
    for (const SizeFlag& size : kSizeFlags) {
      if (size.name.starts_with("--vision-")) refuse_without_tower(flags, {size.name}, findings);
    }
    refuse_without_tower(flags,
                         {"--pixel-shuffle", "--disable-vision-class-token",
                          "--vision-feature-layer", kProjectorWidth},
                         findings);
    return std::nullopt;
  }

  const VisionConfig before = vision;
  TowerConfig& tower = vision.tower;
  tower.feature_layer = flags.integer("--vision-feature-layer").value_or(tower.feature_layer);
  if (!vision.has_projector()) vision.pixel_shuffle = flags.has("--pixel-shuffle");
  if (flags.has("--disable-vision-class-token")) {
    if (!tower.class_token) {
      findings.problem("--disable-vision-class-token: {} has no class token; remove the flag",
                       name_of(tower.kind));
    }
    vision.drop_class_token = tower.class_token;
  }
  if (vision.has_projector() && vision != before) {
    findings.warn(
        "the projector of {} was trained on other features than --vision-feature-layer and "
        "--disable-vision-class-token ask for; the flags win",
        saved->folder.string());
  }
  check_geometry(vision, findings);
  return vision;
}

bool type_sets_ffn(const Flags& flags) {
  if (!flags.has(kLanguageType)) return false;
  for (const std::string& word : flags.words() | std::views::reverse) {
    const FlagSpec* spec = find_flag(word.substr(0, word.find('=')), flags.command());
    if (spec != nullptr && spec->name == kFfn) return false;
    if (spec != nullptr && spec->name == kLanguageType) break;
  }
  return true;
}

void apply_language_model_type(ModelSpec& model, const Flags& flags, const CheckpointInfo* saved,
                               Findings& findings) {
  if (!flags.has(kLanguageType)) return;
  const LanguageModelType& type = language_model_type(flags.text(kLanguageType));
  ModelSpec wanted = model;
  // Without this, the QKV bias of a new model is only the default of all biases.
  if (saved == nullptr) wanted.qkv_bias = flags.has("--add-qkv-bias");
  type.apply_to(wanted);
  if (!type_sets_ffn(flags)) wanted.ffn_hidden = model.ffn_hidden;
  if (saved != nullptr) {
    if (wanted == model) return;
    findings.warn("the MLP or the biases of {} differ from those of {} {}; the checkpoint wins",
                  saved->folder.string(), kLanguageType, type.name);
    return;
  }
  if (flags.has(kFfn) && flags.integer(kFfn) != wanted.ffn_hidden) {
    findings.warn("{} {} overrides {} {} with {}; put {} after it to keep that", kLanguageType,
                  type.name, kFfn, *flags.integer(kFfn), wanted.ffn_hidden, kFfn);
  }
  model = wanted;
}

void add_vision(ModelSpec& model, const Flags& flags, const CheckpointInfo* saved,
                int64_t seq_length, Findings& findings) {
  model.vision = read_tower(flags, saved, findings);
  if (!model.vision) return;
  VisionConfig& vision = *model.vision;
  if (model.retro) {
    findings.problem(
        "a model cannot have both a retriever and a vision tower; remove --retro-add-retriever, or "
        "use a model for text alone");
  }
  if (vision.tower.kind == TowerKind::clip && (saved == nullptr || !saved->model.vision)) {
    vision.tower.norm.epsilon = model.norm.epsilon;
  }
  if (!vision.has_projector()) {
    vision.projector = new_projector(model, flags);
    if (saved != nullptr) check_missing_parts(flags, *saved, findings);
  } else if (flags.has(kLanguageType) && new_projector(model, flags) != vision.projector) {
    findings.warn("the projector of {} differs from that of {} {}; the checkpoint wins",
                  saved->folder.string(), kLanguageType, flags.text(kLanguageType));
  }
  if (seq_length > model.max_positions &&
      (saved == nullptr || model.positions != PositionKind::learned)) {
    findings.warn("--decoder-seq-length {} raises --max-position-embeddings from {}", seq_length,
                  model.max_positions);
    model.max_positions = seq_length;
  }
}

void read_vision_execution(ExecutionConfig& execution, const Flags& flags, const ModelSpec& model,
                           int tp, Findings& findings) {
  if (!model.vision) {
    refuse_without_tower(flags, {"--freeze-ViT", "--freeze-LM"}, findings);
    findings.idle_without(kTowerType, {"--recompute-vision", kAllowMissing});
    return;
  }
  execution.frozen = {.tower = flags.has("--freeze-ViT"), .decoder = flags.has("--freeze-LM")};
  execution.recompute_tower = flags.has("--recompute-vision");

  const TowerConfig& tower = model.vision->tower;
  if (tower.heads < tp) {
    findings.problem("--vision-num-attention-heads {} is below --tensor-model-parallel-size {}",
                     tower.heads, tp);
  }
  for (const auto& [flag, width] :
       {std::pair("--vision-ffn-hidden-size", tower.ffn_hidden),
        std::pair("--projector-hidden-size", model.vision->projector.width)}) {
    if (width % tp == 0) continue;
    findings.problem("{} {} is not a multiple of --tensor-model-parallel-size {}", flag, width, tp);
  }
}

}  // namespace bevatron
