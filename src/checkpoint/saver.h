#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "comm/communicator.h"

namespace bevatron {

struct SaveConfig {
  Path folder;                  ///< --save
  bool async = false;           ///< Write from a snapshot in the background.
  int64_t keep_last = 0;        ///< Older checkpoints are deleted; 0 keeps all.
  bool expects_vacant = false;  ///< Refuse the folder if it holds a checkpoint once it is claimed.
  /// The checkpoints from this iteration on are another run's, and go once the first new one is
  /// committed. Weights alone count as iteration 0.
  std::optional<int64_t> replaces_from;
  /// Unless 0, its multiples stay, and any other save goes once a later one is committed.
  int64_t retain_interval = 0;
  std::optional<int64_t> passing;  ///< Such a save of an earlier job of this run.
};

/// One rank's part of a checkpoint. Pieces may be strided.
struct PiecesToSave {
  Backend* backend = nullptr;
  std::vector<TensorPiece> on_backend;
  std::vector<TensorPiece> on_host;
};

/// Writes a run's native checkpoints. Every method is collective over `world`.
class CheckpointSaver {
 public:
  /// Claims the folder without creating it, and refuses if another job holds it or if it could
  /// not be written.
  CheckpointSaver(const SaveConfig& config, Communicator& world, Log log);
  ~CheckpointSaver();

  /// Reads the tokenizer's files now, so that saves do not depend on what becomes of them.
  void hold_tokenizer(const TokenizerSpec& tokenizer);

  /// The same for the tensors that the run only carries, whose files are checked and kept open.
  void hold_heritage(const Heritage& heritage);

  /// Saves iteration info.training->progress.iteration. Over all ranks, `pieces` cover each logical
  /// tensor exactly once. They may change once this returns.
  void save(const CheckpointInfo& info, const PiecesToSave& pieces);
  /// The same for pieces that are all in host memory.
  void save(const CheckpointInfo& info, const std::vector<TensorPiece>& pieces) {
    save(info, PiecesToSave{.on_host = pieces});
  }

  /// Whether this rank still has an asynchronous save to commit, and whether it has finished
  /// writing its part. Not collective.
  bool pending() const;
  bool written() const;
  /// Waits for the asynchronous save in flight, if any, and commits it.
  void finish();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace bevatron
