#include "checkpoint/saver.h"

#include <nlohmann/json.hpp>

#include <chrono>
#include <future>
#include <utility>

#include "checkpoint/folders.h"
#include "checkpoint/native/save_folder.h"
#include "checkpoint/native/shard.h"
#include "comm/collectives.h"
#include "tensor/host.h"

namespace bevatron {
namespace {

constexpr int kRoot = 0;

// Ranks exchange outcomes, not exceptions, so that a failure on one is a failure on all and none
// is left waiting. An outcome is one of these marks, followed by the result or the message.
constexpr char kSuccess = '+';
constexpr char kFailure = '-';

template <class Step>
std::string outcome_of(const Step& step) {
  try {
    return kSuccess + step();
  } catch (const std::exception& error) {
    return kFailure + std::string(error.what());
  }
}

bool same_files(const TokenizerSpec& a, const TokenizerSpec& b) {
  return a.kind == b.kind && a.vocab_file == b.vocab_file && a.merge_file == b.merge_file &&
         a.model == b.model && a.null_vocab_size == b.null_vocab_size;
}

std::vector<TensorPiece> snapshot_of(std::vector<TensorPiece> pieces) {
  for (TensorPiece& piece : pieces) {
    const Tensor copy = Tensor::on_host(piece.values.dtype(), piece.values.shape());
    copy_on_host(piece.values, copy);
    piece.values = copy;
  }
  return pieces;
}

/// Returns the shard's record, or nothing where the rank has no pieces and so writes no file.
std::string write_pieces(const Path& folder, int rank, const std::vector<TensorPiece>& pieces) {
  if (pieces.empty()) return {};
  if (!is_present(folder)) fail("it cannot see {}; all nodes must share --save", folder.string());
  std::vector<StoredPiece> stored;
  stored.reserve(pieces.size());
  for (const TensorPiece& piece : pieces) {
    stored.push_back({piece.name, piece.logical_shape, piece.values.dtype(), area_of(piece)});
  }
  const auto block_of = [&](size_t index, const Rectangle& block) {
    return view_of(pieces[index].values, area_of(pieces[index]), block);
  };
  return json_text(shard_json(write_shard(folder, rank, stored, block_of)));
}

}  // namespace

class CheckpointSaver::State {
 public:
  State(SaveConfig config, Communicator& world, Log log)
      : config_(std::move(config)), world_(world), log_(std::move(log)) {
    on_root("claiming the checkpoint folder", [&] {
      folder_.emplace(config_, log_);
      return std::string();
    });
  }

  void hold_tokenizer(const TokenizerSpec& tokenizer) {
    on_root("copying the tokenizer", [&] {
      copy_tokenizer(tokenizer);
      return std::string();
    });
  }

  void hold_heritage(const Heritage& heritage) {
    on_root("opening the tensors to carry", [&] {
      carried_.emplace(heritage.tensors).verify();
      return std::string();
    });
  }

  void save(const CheckpointInfo& info, const std::vector<TensorPiece>& pieces) {
    require(info.training.has_value(), "a saved checkpoint needs its iteration");
    finish();
    info_ = info;
    staged_ = on_root("starting a checkpoint", [&] { return explained([&] { return begin(); }); });

    const auto write = [folder = staged_, rank = world_.rank()](const auto& values) {
      return outcome_of([&] { return write_pieces(folder, rank, values); });
    };
    if (!config_.async) return commit(write(pieces));
    try {
      writing_ = std::async(std::launch::async, write, snapshot_of(pieces));
    } catch (const std::exception& error) {
      log_.warn("--async-save: rank {} has no room for a snapshot ({}), so it writes at once",
                world_.rank(), error.what());
      std::promise<std::string> written;
      written.set_value(write(pieces));
      writing_ = written.get_future();
    }
  }

  bool pending() const { return writing_.valid(); }

  bool written() const {
    return !pending() || writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  void finish() {
    if (pending()) commit(writing_.get());
  }

 private:
  /// Runs `step` on the root, and gives all ranks its result or its error.
  template <class Step>
  std::string on_root(std::string_view what, const Step& step) {
    const std::string outcome =
        broadcast_text(world_, world_.rank() == kRoot ? outcome_of(step) : "", kRoot, what);
    if (outcome.front() == kFailure) throw Error(outcome.substr(1));
    return outcome.substr(1);
  }

  /// Runs one of the root's steps. If it fails, clears up and says what that means for the run.
  template <class Step>
  std::string explained(const Step& step) {
    try {
      return step();
    } catch (const std::exception& error) {
      folder_->abandon();
      fail("cannot save iteration {} to {} (earlier checkpoints there are intact): {}",
           info_.training->progress.iteration, config_.folder.string(), error.what());
    }
  }

  /// Reads each source once: it may lie in the checkpoint that was resumed, which keep_last
  /// deletes.
  void copy_tokenizer(const std::optional<TokenizerSpec>& source) {
    if (!source) {
      tokenizer_.reset();
    } else if (!tokenizer_ || !same_files(*source, tokenizer_source_)) {
      tokenizer_ = TokenizerCopy::of(*source);
      tokenizer_source_ = *source;
    }
  }

  std::string begin() {
    copy_tokenizer(info_.tokenizer);
    return folder_->begin(info_.training->progress.iteration);
  }

  void commit(const std::string& outcome) {
    const std::vector<std::string> outcomes =
        gather_text(world_, outcome, kRoot, "waiting for the checkpoint's shards");
    on_root("committing the checkpoint", [&] {
      return explained([&] {
        write_index(staged_, info_, tokenizer_, shards_in(outcomes),
                    carried_ ? &*carried_ : nullptr);
        folder_->commit();
        return std::string();
      });
    });
  }

  static std::vector<ShardRecord> shards_in(const std::vector<std::string>& outcomes) {
    std::vector<ShardRecord> shards;
    for (size_t rank = 0; rank < outcomes.size(); ++rank) {
      const std::string_view text = std::string_view(outcomes[rank]).substr(1);
      if (outcomes[rank].front() == kFailure) fail("rank {}: {}", rank, text);
      if (text.empty()) continue;
      shards.push_back(parse_shard(JsonField::parse(text, fmt::format("rank {}", rank))));
    }
    return shards;
  }

  SaveConfig config_;
  Communicator& world_;
  Log log_;
  std::optional<SaveFolder> folder_;  // On the root only, like the tokenizer.
  std::optional<TokenizerCopy> tokenizer_;
  TokenizerSpec tokenizer_source_;
  std::optional<CarriedTensors> carried_;
  CheckpointInfo info_;
  Path staged_;
  std::future<std::string> writing_;  // Last, so that its thread ends before the folder is let go.
};

CheckpointSaver::CheckpointSaver(const SaveConfig& config, Communicator& world, Log log)
    : state_(std::make_unique<State>(config, world, std::move(log))) {}

CheckpointSaver::~CheckpointSaver() = default;

void CheckpointSaver::hold_tokenizer(const TokenizerSpec& tokenizer) {
  state_->hold_tokenizer(tokenizer);
}

void CheckpointSaver::hold_heritage(const Heritage& heritage) { state_->hold_heritage(heritage); }

void CheckpointSaver::save(const CheckpointInfo& info, const std::vector<TensorPiece>& pieces) {
  state_->save(info, pieces);
}

bool CheckpointSaver::pending() const { return state_->pending(); }
bool CheckpointSaver::written() const { return state_->written(); }
void CheckpointSaver::finish() { state_->finish(); }

}  // namespace bevatron
