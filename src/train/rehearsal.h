#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "backend/meta_backend.h"
#include "comm/recording/recording_mesh.h"
#include "data/microbatch.h"
#include "train/train_config.h"

namespace bevatron {

/// One rank's tensors, in bytes.
struct RankMemory {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;    ///< The update rule's state, and the master weights of a 16-bit model.
  int64_t activations = 0;  ///< All else that exists at the peak.
  int64_t gaps = 0;         ///< What the arena takes from the device beyond the peak.
  int64_t offloaded = 0;  ///< The optimizer's values in a GPU's host, which no other field counts.

  int64_t state() const { return weights + gradients + optimizer; }
  int64_t peak() const { return state() + activations; }
};

struct RehearsedRank {
  RankMemory memory;
  int64_t expert_elements = 0;  ///< Those of its trained weights, before any sharding.
  /// So far, at each mark of the trace.
  std::vector<double> flops;
  std::vector<double> busy_seconds;
  Trace trace;
};

/// Rates for a rehearsal of which only the memory counts. A GPU's is apart from its host's.
inline DeviceRates rates_for_memory(bool is_gpu) { return {.host_bytes = is_gpu ? 1.0 : 0.0}; }

/// Of the run's largest step.
int64_t microbatches_per_rank(const TrainConfig& config);
/// The microbatches of each step that a Rehearsal runs.
std::vector<int64_t> rehearsed_steps(const TrainConfig& config);

/// A run's real model, optimizer and schedule on the meta backend and a recording mesh.
///
/// A pipeline repeats itself once it is full, so a long step is stood in for by two short ones. The
/// traces have a mark before the first step and after each.
class Rehearsal {
 public:
  /// Every microbatch holds `samples`; if there are none, the largest that `config` allows.
  /// `config` must outlive this.
  Rehearsal(const TrainConfig& config, std::span<const Sample> samples, const DeviceRates& rates);

  /// The stages of the pipeline that holds the world rank `rank`, in order.
  std::vector<RehearsedRank> run_pipeline(int rank) const;

  /// From a running total at each mark, how much it grows in a whole step.
  double per_step(std::span<const double> at_marks) const;

 private:
  RehearsedRank run_rank(Mesh& mesh, Recorder& recorder) const;

  const TrainConfig& config_;
  DeviceRates rates_;
  std::vector<Sample> samples_;
  double shrunk_by_ = 1;        ///< The run's microbatch over the rehearsed one.
  double microbatches_ = 0;     ///< Rehearsed ones that make up a rank's real step.
  std::vector<int64_t> steps_;  ///< The microbatches of each.
  /// Long samples take real memory, so all ranks share one copy, made by the first to need it.
  mutable std::once_flag packed_;
  mutable std::vector<Microbatch> batch_;
};

}  // namespace bevatron
