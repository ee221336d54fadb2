#include "checkpoint/native/reader.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "checkpoint/native/shard.h"

namespace bevatron {
namespace {

class NativeCheckpoint final : public Checkpoint {
 public:
  explicit NativeCheckpoint(const Path& folder) : index_(read_index(folder)) {
    for (const ShardRecord& shard : index_.shards) {
      for (const StoredPiece& piece : shard.pieces)
        tensors_[piece.name].push_back({&shard, &piece});
    }
  }

  const CheckpointInfo& info() const override { return index_.info; }

  std::vector<std::string> tensor_names() const override {
    std::vector<std::string> names;
    names.reserve(tensors_.size());
    for (const auto& [name, places] : tensors_) names.emplace_back(name);
    return names;
  }

  std::optional<StoredTensor> find(std::string_view name) const override {
    const auto tensor = tensors_.find(name);
    if (tensor == tensors_.end()) return std::nullopt;
    const StoredPiece& piece = *tensor->second.front().piece;
    return StoredTensor{piece.logical_shape, piece.dtype};
  }

  void read(std::span<const TensorPiece> pieces) const override {
    std::vector<std::pair<Place, const TensorPiece*>> reads;
    for (const TensorPiece& wanted : pieces) {
      check_request(*this, wanted);
      for (const Place& place : tensors_.at(wanted.name)) {
        if (overlap(place.piece->area, area_of(wanted))) reads.emplace_back(place, &wanted);
      }
    }
    // One file at a time, from front to back.
    std::ranges::sort(reads, {}, [](const auto& read) {
      return std::tuple(read.first.shard, read.first.piece->offset, read.second->row);
    });
    const std::scoped_lock lock(mutex_);
    for (const auto& [place, wanted] : reads) reader_of(*place.shard).read(*place.piece, *wanted);
  }

  void verify_files() const override {
    const std::scoped_lock lock(mutex_);
    open_shard_ = nullptr;
    for (const ShardRecord& shard : index_.shards) reader_of(shard);
  }

 private:
  struct Place {
    const ShardRecord* shard;
    const StoredPiece* piece;
  };

  /// The last shard stays open, for callers that read a few rows at a time.
  ShardReader& reader_of(const ShardRecord& shard) const {
    if (open_shard_ != &shard) {
      reader_ = ShardReader(index_.info.folder, shard);
      open_shard_ = &shard;
    }
    return *reader_;
  }

  NativeIndex index_;
  std::map<std::string_view, std::vector<Place>> tensors_;
  mutable std::mutex mutex_;
  mutable const ShardRecord* open_shard_ = nullptr;
  mutable std::optional<ShardReader> reader_;
};

}  // namespace

std::unique_ptr<Checkpoint> open_native_checkpoint(const Path& folder) {
  return std::make_unique<NativeCheckpoint>(folder);
}

}  // namespace bevatron
