#include "formats/join.h"

#include <utility>

#include "formats/hugging_face/reader.h"
#include "formats/open.h"
#include "models/options.h"
#include "models/vision/presets.h"

namespace bevatron {
namespace {

class JoinedCheckpoint final : public Checkpoint {
 public:
  JoinedCheckpoint(std::unique_ptr<Checkpoint> decoder, std::unique_ptr<Checkpoint> tower)
      : decoder_(std::move(decoder)), tower_(std::move(tower)), info_(decoder_->info()) {
    const CheckpointInfo& images = tower_->info();
    info_.training.reset();
    info_.model.vision = VisionConfig{images.model.vision.value().tower};
    info_.model.look_ahead = {};
    // How a tile is made belongs to the tower; the rest is up to the run that trains the pair.
    ImageFormat& format = info_.image_format.emplace(standard_image_format(*info_.model.vision));
    if (images.image_format) {
      format.mean = images.image_format->mean;
      format.deviation = images.image_format->deviation;
      format.tiling.center_crop = images.image_format->tiling.center_crop;
      format.resizing = images.image_format->resizing;
    }
  }

  const CheckpointInfo& info() const override { return info_; }

  std::vector<std::string> tensor_names() const override {
    std::vector<std::string> names;
    for (LogicalTensor& tensor : logical_tensors(info_.model))
      names.push_back(std::move(tensor.name));
    return names;
  }

  std::optional<StoredTensor> find(std::string_view name) const override {
    if (name.starts_with(kProjectorPrefix)) return std::nullopt;
    return holder_of(name).find(name);
  }

  void read(std::span<const TensorPiece> pieces) const override {
    for (const TensorPiece& piece : pieces) holder_of(piece.name).read({&piece, 1});
  }

  void verify_files() const override {
    decoder_->verify_files();
    tower_->verify_files();
  }

 private:
  const Checkpoint& holder_of(std::string_view name) const {
    return name.starts_with(kTowerPrefix) ? *tower_ : *decoder_;
  }

  std::unique_ptr<Checkpoint> decoder_;
  std::unique_ptr<Checkpoint> tower_;
  CheckpointInfo info_;
};

}  // namespace

std::unique_ptr<Checkpoint> join_tower(std::unique_ptr<Checkpoint> decoder,
                                       const Path& tower_folder, const Log& log) {
  const CheckpointInfo& info = decoder->info();
  if (info.model.retro) {
    fail<UsageError>("--vision-tower: {} has a retriever, and a model cannot have both",
                     info.folder.string());
  }
  if (info.model.vision) {
    log.info("Taking only the language model of {}, without its tower and projector.",
             info.folder.string());
  }
  if (info.model.look_ahead.depths > 0)
    log.info(
        "Leaving out the modules of multi-token prediction, which an image model cannot have.");
  std::unique_ptr<Checkpoint> tower = hugging_face::open_lone_tower(tower_folder);
  if (!tower) tower = open_best_checkpoint(tower_folder, log);
  if (!tower->info().model.vision) {
    fail<UsageError>(
        "--vision-tower {} holds a language model; name a CLIP, SigLIP or InternViT, or an image "
        "model",
        tower_folder.string());
  }
  auto joined = std::make_unique<JoinedCheckpoint>(std::move(decoder), std::move(tower));
  for (const std::string& fault : option_faults(joined->info().model)) {
    fail<UsageError>("--vision-tower: {}; choose another language model than {}", fault,
                     joined->info().folder.string());
  }
  return joined;
}

}  // namespace bevatron
