#include "formats/amended.h"

namespace bevatron {
namespace {

class AmendedCheckpoint final : public Checkpoint {
 public:
  AmendedCheckpoint(std::unique_ptr<Checkpoint> original, CheckpointInfo info)
      : original_(std::move(original)), info_(std::move(info)) {}

  const CheckpointInfo& info() const override { return info_; }
  std::vector<std::string> tensor_names() const override { return original_->tensor_names(); }
  std::optional<StoredTensor> find(std::string_view name) const override {
    return original_->find(name);
  }
  void read(std::span<const TensorPiece> pieces) const override { original_->read(pieces); }
  uint64_t fingerprint() const override { return original_->fingerprint(); }
  void verify_files() const override { original_->verify_files(); }
  void verify(std::span<const TensorPiece> pieces) const override { original_->verify(pieces); }

 private:
  std::unique_ptr<Checkpoint> original_;
  CheckpointInfo info_;
};

}  // namespace

std::unique_ptr<Checkpoint> amend(std::unique_ptr<Checkpoint> checkpoint, CheckpointInfo info) {
  return std::make_unique<AmendedCheckpoint>(std::move(checkpoint), std::move(info));
}

}  // namespace bevatron
