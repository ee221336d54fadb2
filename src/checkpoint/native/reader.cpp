#include "checkpoint/native/reader.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <tuple>
#include <utility>

#include "base/random.h"
#include "checkpoint/native/shard.h"

namespace bevatron {
namespace {

struct Place {
  const ShardRecord* shard;
  const StoredPiece* piece;
};

struct Transfer {
  Place from;
  const TensorPiece* to;
};

/// Copying, hashing and the first touch of the target's pages keep a core busy, and a few requests
/// in flight also hide a network file system's latency.
int64_t threads_for(int64_t bytes) {
  constexpr int64_t kMaxThreads = 4;
  constexpr int64_t kMinBytesEach = 16 << 20;
  cpu_set_t cores;
  if (bytes < 2 * kMinBytesEach || ::sched_getaffinity(0, sizeof cores, &cores) != 0) return 1;
  return std::min<int64_t>({kMaxThreads, CPU_COUNT(&cores), bytes / kMinBytesEach});
}

/// A header grows with the number of tensors, so only a shard's first reader checks it.
class ShardOpener {
 public:
  explicit ShardOpener(const NativeIndex& index) : index_(index), checked_(index.shards.size()) {}

  ShardReader open(const ShardRecord& shard) {
    std::atomic<bool>& checked = checked_[&shard - index_.shards.data()];
    ShardReader reader(index_.info.folder, shard, !checked);
    checked = true;
    return reader;
  }

 private:
  const NativeIndex& index_;
  std::vector<std::atomic<bool>> checked_;
};

void run_transfers(ShardOpener& shards, const std::vector<Transfer>& transfers, int64_t threads) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    const ShardRecord* open_shard = nullptr;
    std::optional<ShardReader> reader;
    for (size_t index = next++; index < transfers.size(); index = next++) {
      const auto& [from, to] = transfers[index];
      if (std::exchange(open_shard, from.shard) != from.shard)
        reader.emplace(shards.open(*from.shard));
      reader->read(*from.piece, *to);
    }
  };
  std::vector<std::future<void>> others;
  while (std::ssize(others) < threads - 1) others.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& other : others) other.get();
}

class NativeCheckpoint final : public Checkpoint {
 public:
  explicit NativeCheckpoint(const Path& folder) : index_(read_index(folder)), opener_(index_) {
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
    std::vector<Transfer> transfers;
    int64_t bytes = 0;
    for (const TensorPiece& wanted : pieces) {
      check_request(*this, wanted);
      bytes += wanted.values.byte_count();
      for (const Place& place : tensors_.at(wanted.name)) {
        if (overlap(place.piece->area, area_of(wanted))) transfers.push_back({place, &wanted});
      }
    }
    // One file after the other, from front to back.
    std::ranges::sort(transfers, {}, [](const Transfer& transfer) {
      return std::tuple(transfer.from.shard, transfer.from.piece->offset, transfer.to->row);
    });
    run_transfers(opener_, transfers, threads_for(bytes));
  }

  uint64_t fingerprint() const override {
    RandomKey key;
    for (const ShardRecord& shard : index_.shards) {
      for (const StoredPiece& piece : shard.pieces) {
        for (const uint64_t checksum : piece.checksums) key = key.with(checksum);
      }
    }
    return key.value;
  }

  void verify_files() const override {
    for (const ShardRecord& shard : index_.shards) {
      const ShardReader checks_size_and_header(index_.info.folder, shard);
    }
  }

 private:
  NativeIndex index_;
  mutable ShardOpener opener_;
  std::map<std::string_view, std::vector<Place>> tensors_;
};

}  // namespace

std::unique_ptr<Checkpoint> open_native_checkpoint(const Path& folder) {
  return std::make_unique<NativeCheckpoint>(folder);
}

}  // namespace bevatron
