#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "infer/request.h"
#include "models/model.h"

namespace bevatron {

/// None of these changes a result.
struct BatchLimits {
  int64_t max_sequences = 64;  ///< That run at once. Further ones wait their turn.
  int64_t pass_tokens = 512;   ///< Longer prompts go in chunks.
  /// The most that the caches take on each rank. It is taken as it is needed. 0 chooses, within
  /// half of what the weights leave of the device.
  int64_t cache_bytes = 0;
};

/// Runs many sequences through one model, which join and leave between its passes. Their caches
/// are pages of one pool, and a sequence takes over the longest prefix that another has computed,
/// even one that has ended. When the pool is full, the youngest sequences wait and are computed
/// again. On the CPU, none of this changes a bit of any sequence's result.
///
/// One thread at a time may call it, except that the const methods marked so are safe from any.
///
/// Under tensor parallelism each rank of the group makes one. The group's first rank takes the
/// requests, and the others call follow().
///
/// Over a training run's own model: make one between two steps, and destroy it before the next, as
/// its caches hold for one set of weights. It uses no dropout and changes nothing that training
/// reads. Each data-parallel replica may run requests of its own.
class Batcher {
 public:
  /// Why a model that is laid out so cannot be run, as the name of the feature, such as "pipeline
  /// parallelism"; or nothing. Pipeline, context and expert parallelism and sharded weights cannot.
  static std::optional<std::string> obstacle(const MeshShape& mesh, bool shards_weights);

  /// `model` needs its weights only from the first step on. Only ids below `pickable_ids`, the size
  /// of the tokenizer, are generated. `sharing_ranks` divide the device's memory.
  Batcher(Model& model, const ModelSpec& spec, Backend& backend, Mesh& mesh, int64_t pickable_ids,
          const BatchLimits& limits = {}, int sharing_ranks = 1);
  /// On the first rank, it also ends the others' follow().
  ~Batcher();

  /// The most tokens that one sequence can see: the model's context, or less if the pool holds
  /// less. The last generated token needs no room. Safe from any thread.
  int64_t context() const;
  /// Throws a UsageError for a request that cannot run: its prompt, called `name`, is empty, is
  /// longer than context() (by more than 1, if it is only scored) or has an id that the model
  /// lacks, or a setting is out of range. Safe from any thread.
  void check(const TokenRequest& request, std::string_view name = "the prompt") const;

  /// Checks the request and queues it, however many wait. Sequences start in this order, and one
  /// waits while another is computing a prefix that they share.
  SequenceId submit(TokenRequest request);
  /// No further event comes. Its cache stays to be shared. An id that has ended is passed over.
  void cancel(SequenceId sequence);

  /// One pass of the model. There may be no event while prompts are being read. An idle one returns
  /// at once; with followers, call it at least once a minute even then, or they time out. If it
  /// throws, the running sequences are gone, as if cancelled.
  std::vector<SequenceEvent> step();
  bool idle() const;
  int64_t waiting() const;  ///< Sequences that are not in the batch yet.
  int64_t running() const;
  /// The tokens that have gone through the model so far.
  int64_t computed_tokens() const;

  bool leads() const;
  /// For the other ranks: does the first one's passes with it, until its Batcher is destroyed.
  void follow();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace bevatron
