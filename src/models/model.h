#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "base/files.h"
#include "comm/mesh.h"
#include "models/decoder/stage.h"
#include "nn/experts/load_ledger.h"

namespace bevatron {

/// A model that runs beside the trained one, and whose weights never change.
struct FrozenModel {
  ModelSpec model;
  Path checkpoint;
};

/// How a model of any depth runs frozen, on the ranks and in the precision of `trained`.
ExecutionConfig frozen_execution(const ExecutionConfig& trained);

/// One rank's part of a decoder: its stages, one for each chunk, and what they share.
/// It takes no tensor memory before allocate().
class Model {
 public:
  Model(const ModelSpec& config, const ExecutionConfig& execution, Backend& backend, Mesh& mesh,
        const BucketPolicy& buckets = {});

  void allocate();
  void seed_dropout(uint64_t seed) { context_.dropout_key = RandomKey{seed}.with("dropout"); }

  /// Off, the passes that follow are the base's alone. No backward pass may be open.
  void switch_adapter(bool on) { context_.adapter_on = on; }
  /// On, products take no 8-bit operands, whose scales would mix the tokens, and on the CPU the
  /// ranks' sums have one order.
  void switch_generation(bool on);
  const std::optional<AdapterSpec>& adapter() const { return adapter_; }

  ParamStore& params() { return params_; }
  std::vector<Stage*> chunks();
  int microbatch_group() const { return microbatch_group_; }  ///< As in PipelineSplit.
  /// For a model that is whole on this rank.
  DecoderStage& whole() { return stages_.front(); }
  const Objective& objective() const { return *objective_; }
  Model* teacher() const { return teacher_.get(); }  ///< Null without one. It is allocated too.
  /// What allocate() takes for weights.
  int64_t weight_bytes() const {
    return params_.weight_bytes() + (teacher_ ? teacher_->weight_bytes() : 0);
  }
  Fp8Scaling* fp8() const { return context_.fp8; }
  LoadLedger* ledger() const { return context_.experts.ledger; }  ///< Null without experts.
  /// The multiple that a microbatch's token count must be.
  int64_t token_multiple() const {
    return context_.tp.sequence_parallel() ? context_.tp.size() : 1;
  }

 private:
  std::shared_ptr<const Objective> objective_;
  int microbatch_group_;
  ParamStore params_;
  std::optional<AdapterSpec> adapter_;
  std::optional<Fp8Scaling> fp8_;
  std::optional<LoadLedger> ledger_;
  LayerContext context_;
  std::deque<DecoderStage> stages_;
  std::unique_ptr<Model> teacher_;
};

}  // namespace bevatron
