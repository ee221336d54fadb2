#include "models/decoder/stage.h"

#include <algorithm>
#include <ranges>

#include "models/latent_options.h"
#include "nn/context_parallel/context_split.h"
#include "nn/kv_cache.h"

namespace bevatron {
namespace {

/// Keeps only this rank's part of a tensor that all tensor-parallel ranks hold alike.
Saved save_partitioned(const LayerContext& context, const Tensor& whole) {
  const TensorParallel& tp = context.tp;
  if (tp.sequence_parallel() || whole.count() % tp.size() != 0) return Var{whole}.save();
  const Tensor block = tp.own_block(whole.flatten());
  const Tensor kept = context.backend.empty_like(block);
  context.backend.run(Copy{block, kept});
  return
      [&tp, kept, shape = whole.shape()] { return tp.gather_blocks(kept).wait().reshape(shape); };
}

bool all_frozen(const ParamStore& store, ParamRange range) {
  return std::ranges::all_of(
      store.params() | std::views::take(range.end) | std::views::drop(range.first), &Param::frozen);
}

/// For each token of the cache's pass. Dynamic scaling changes the frequencies at every new token,
/// and earlier keys stay as they were turned, as they do in transformers.
std::vector<int32_t> text_lengths(const KvCache& cache) {
  std::vector<int32_t> lengths;
  for (const CachedRun& run : cache.runs()) {
    for (int32_t i = 1; i <= run.tokens; ++i)
      lengths.push_back(std::max(run.read_length, run.first_position + i));
  }
  return lengths;
}

}  // namespace

DecoderStage::DecoderStage(const LayerContext& context, const ModelSpec& config,
                           const ExecutionConfig& execution, const StagePlace& place)
    : context_(context), config_(config), execution_(execution) {
  ParamStore& params = context.params;
  if (turns_channels(config)) {
    rotary_.emplace(context.backend, config.rotary, config.rotary_head_size());
    if (config.window_rotary)
      window_rotary_.emplace(context.backend, *config.window_rotary, config.rotary_head_size());
  }

  Param* words = nullptr;
  if (place.is_first()) {
    const bool shared = (config.tied_output || config.look_ahead.depths > 0) && !place.is_last();
    words = &declare_vocabulary("embedding.words.weight", shared ? Tie::original : Tie::none);
    Param* positions = nullptr;
    if (config.positions == PositionKind::learned) {
      positions =
          &params.declare({.segments = {{"embedding.positions.weight", config.max_positions}},
                           .cols = config.hidden,
                           .init = {config.embedding_init_std.value_or(config.init_std)},
                           .partial_gradient = context.tp.sequence_parallel()});
    }
    embedding_.emplace(context, *words, positions, embedding_config());
  }
  embedding_params_ = params.end_part();
  if (place.is_first() && config.vision) images_.emplace(context, config, execution);
  image_params_ = params.end_part();

  const LayerRange layers = layers_of_stage(config.layers, execution.pipeline, place);
  const bool selective = execution.recompute.selected().core;
  for (int64_t layer = layers.first; layer < layers.first + layers.count; ++layer) {
    const LayerSpec spec = layer_spec(config, execution, layer);
    const std::string prefix = fmt::format("layers.{}.", layer);
    if (const auto& fp8 = execution.fp8;
        fp8 && (layer < fp8->wide_first_layers || layer >= config.layers - fp8->wide_last_layers)) {
      context.fp8->leave_wide(prefix);
    }
    blocks_.emplace_back(context, prefix, spec);
    if (spec.reads_neighbours) {
      require(place.is_first() && place.is_last() && !context.tp.sequence_parallel(),
              "Retro takes neither pipeline nor sequence parallelism");
      cross_attention_.try_emplace(layer, context, config, layer, embedding_.value(), selective);
    }
    block_params_.push_back(params.end_part());
  }

  if (place.is_last()) declare_output(words);
  output_params_ = params.end_part();
  params.end_buckets();
}

size_t DecoderStage::part_end(size_t block, bool training) const {
  return block + std::max<size_t>(training ? recomputed_from(block) : 0, 1);
}

std::vector<ModelPart> DecoderStage::parts(bool training) const {
  std::vector<ModelPart> parts;
  if (embedding_) parts.push_back({{embedding_params_.first, image_params_.end}});
  for (size_t block = 0; block < blocks_.size();) {
    const size_t end = part_end(block, training);
    // Retro's first layer of cross-attention embeds the neighbours.
    const size_t encoding = cross_attention_.empty() ? end : cross_attention_.begin()->first;
    parts.push_back({{block_params_[block].first, block_params_[end - 1].end},
                     encoding >= block && encoding < end ? embedding_params_ : ParamRange()});
    block = end;
  }
  const bool embeds = config_.tied_output || look_ahead_;
  if (output_) parts.push_back({output_params_, embeds ? embedding_params_ : ParamRange()});
  return parts;
}

void DecoderStage::declare_output(Param* words) {
  const auto shared_words = [&]() -> Param& {
    if (words == nullptr) words = &declare_vocabulary("embedding.words.weight", Tie::copy);
    return *words;
  };
  final_norm_.emplace(context_, "final_norm", config_.hidden, config_.norm);
  const OutputLayer& output = output_.emplace(
      context_,
      config_.tied_output ? shared_words() : declare_vocabulary("output.weight", Tie::none),
      LogitOptions{config_.logit_multiplier.value_or(1), config_.logit_soft_cap.value_or(0)});
  if (config_.look_ahead.depths == 0) return;
  const Embedding& embedding =
      look_ahead_embedding_.emplace(context_, shared_words(), nullptr, embedding_config());
  look_ahead_.emplace(context_, config_,
                      LookAheadModules::Shared{embedding, output, *execution_.objective},
                      execution_);
}

EmbeddingConfig DecoderStage::embedding_config() const {
  return {config_.embedding_dropout.value_or(config_.hidden_dropout),
          config_.embedding_multiplier.value_or(1), config_.untrained_id};
}

Param& DecoderStage::declare_vocabulary(const char* name, Tie tie) const {
  const bool embeds = std::string_view(name).starts_with("embedding.");
  const double deviation =
      embeds ? config_.embedding_init_std.value_or(config_.init_std) : config_.init_std;
  return context_.params.declare({.segments = {{name, config_.vocab_size}},
                                  .cols = config_.hidden,
                                  .init = {deviation},
                                  .split = Split::rows,
                                  .row_multiple = config_.vocab_multiple,
                                  .tie = tie,
                                  .role = ParamRole::vocabulary});
}

Pass DecoderStage::begin_pass(Tape& tape, const OwnTokens& own, KvCache* cache) {
  Backend& backend = context_.backend;
  const Microbatch& batch = own.batch();
  const int64_t positions = *std::max_element(batch.positions.begin(), batch.positions.end()) + 1;
  require(config_.positions != PositionKind::learned || positions <= config_.max_positions,
          "a position lies past the learned ones");
  Pass pass{.tape = &tape,
            .training = tape.recording(),
            .positions = upload(backend, batch.positions),
            .token_keys = upload(backend, batch.token_keys),
            .segment_offsets = upload(backend, batch.segment_offsets),
            .cache = cache,
            .split = own.split()};
  const auto held = pass.split ? pass.split->tokens() : std::span<const int32_t>();
  const auto angles = [&](std::optional<RotaryTable>& table) {
    if (!table) return RotaryAngles();
    if (cache != nullptr)
      return table->angles_at(batch.positions, text_lengths(*cache), pass.positions);
    return table->angles(own.whole().positions, own.whole().sample_offsets, pass.positions, held);
  };
  pass.rotary = angles(rotary_);
  pass.window_rotary = angles(window_rotary_);
  return pass;
}

size_t DecoderStage::recomputed_from(size_t block) const {
  const auto layers = static_cast<size_t>(execution_.recompute.layers);
  switch (execution_.recompute.mode) {
    case RecomputeMode::uniform: return std::min(layers, blocks_.size() - block);
    case RecomputeMode::block: return block < layers ? 1 : 0;
    default: return 0;
  }
}

Var DecoderStage::embed(const Pass& pass, const OwnTokens& own) const {
  const Var text = embedding_.value()(pass, own.batch().tokens);
  return images_ ? (*images_)(pass, text, own.whole().tiles) : text;
}

Var DecoderStage::run_blocks(const Pass& pass, RetroPass* retro, Var x, size_t first,
                             size_t end) const {
  for (size_t block = first; block < end; ++block) {
    DecoderBlock::Insert read_neighbours;
    if (retro != nullptr && cross_attention_.contains(block)) {
      read_neighbours = [&](const Var& h) { return cross_attention_.at(block)(pass, *retro, h); };
    }
    // The backward pass ends at the first block that an adapter changes.
    Tape silent(false);
    Pass inner = pass;
    if (context_.adapter != nullptr && !x.grad.wanted() &&
        all_frozen(context_.params, block_params_[block])) {
      inner.tape = &silent;
    }
    x = blocks_[block](inner, std::move(x), read_neighbours);
  }
  return x;
}

Var DecoderStage::recomputing(const Pass& pass, const Var& x,
                              std::function<Var(const Pass&, const Var&)> layers) const {
  const auto body = [pass, layers = std::move(layers)](Tape& tape, const Var& h) {
    if (tape.recording()) return layers(pass.again(tape), h);
    Pass first = pass;
    first.tape = &tape;
    return layers(first, h);
  };
  return recompute(
      *pass.tape, context_.backend, x,
      execution_.partition_saved_inputs ? save_partitioned(context_, x.value) : x.save(), body);
}

std::vector<Var> DecoderStage::forward(const StageRun& run, std::vector<Var> inputs) {
  Backend& backend = context_.backend;
  const OwnTokens own(context_, run.batch);
  Pass pass = begin_pass(run.tape, own);
  pass.fp8 = run.fp8;
  pass.sample_offsets = run.batch.sample_offsets;
  pass.side_totals = run.side_totals;
  pass.routing_scale = run.scales.routing;
  const auto retro = RetroPass::begin(backend, config_, pass, run.batch, nullptr);
  const std::vector<ModelPart> all_parts = parts(pass.training);
  // The tape runs backward, so its two nodes enclose the part's own in the other order.
  auto run_part = [&, part = all_parts.begin()](const auto& body) mutable {
    run.tape.record([call = run.on_gradients, own = part++->own] { call(own); });
    run.before_part();
    body();
    run.tape.record(run.before_part);
  };

  Var x = embedding_ ? Var() : std::move(inputs.at(0));
  if (embedding_) run_part([&] { x = embed(pass, own); });
  for (size_t block = 0; block < blocks_.size();) {
    const size_t end = part_end(block, pass.training);
    const auto blocks = [this, retro, block, end](const Pass& inner, const Var& h) {
      return run_blocks(inner, retro.get(), h, block, end);
    };
    run_part([&] {
      x = pass.training && recomputed_from(block) > 0
              ? recomputing(pass, x, blocks)
              : run_blocks(pass, retro.get(), std::move(x), block, end);
    });
    block = end;
  }
  if (!output_) return {x};

  run_part([&] { add_losses(run, pass, own.batch(), final_norm_.value()(pass, x)); });
  return {};
}

void DecoderStage::add_losses(const StageRun& run, const Pass& pass, const Microbatch& own,
                              const Var& states) const {
  const Objective& objective = run.objective != nullptr ? *run.objective : *execution_.objective;
  objective.add_loss({context_.backend, pass, own, output_.value(), states, run.lesson},
                     run.loss_total, run.scales.loss);
  if (pass.split && run.objective == nullptr && !objective.traits().judges_answers) {
    // The first rank answers for the microbatch, and so takes the others' losses.
    Communicator& ranks = pass.split->ranks();
    ranks.all_reduce(run.loss_total, Reduction::sum, "the context's loss").wait();
    if (ranks.rank() > 0) context_.backend.run(Fill{run.loss_total, 0});
  }
  if (!look_ahead_ || !pass.training) return;
  const auto run_layer = [this](const Pass& ahead, const DecoderBlock& layer, const Var& x) {
    if (execution_.recompute.mode != RecomputeMode::uniform) return layer(ahead, x);
    return recomputing(ahead, x,
                       [&layer](const Pass& inner, const Var& h) { return layer(inner, h); });
  };
  look_ahead_->add_losses(run, pass, states, run_layer);
}

Tensor DecoderStage::infer(const Microbatch& batch, KvCache* cache, RetroReading* reading) {
  require(embedding_ && output_, "logits need every layer");
  Tape tape(false);
  const OwnTokens own(context_, batch);
  Pass pass = begin_pass(tape, own, cache);
  const auto retro = RetroPass::begin(context_.backend, config_, pass, batch, reading);
  return run_blocks(pass, retro.get(), embed(pass, own), 0, blocks_.size()).value;
}

Tensor DecoderStage::logits_of(const Tensor& states) const {
  Tape tape(false);
  return output_.value().all_logits(final_norm_.value()({.tape = &tape}, {states}).value,
                                    config_.vocab_size);
}

Tensor DecoderStage::logits(const Microbatch& batch) {
  return logits_of(infer(batch, nullptr, nullptr));
}

Tensor DecoderStage::read(std::span<const int32_t> tokens, KvCache& cache,
                          const Attachments& attachments) {
  Microbatch batch{.tokens = {tokens.begin(), tokens.end()},
                   .token_keys = std::vector<int64_t>(tokens.size()),
                   .segment_offsets = {0},
                   .tiles = {attachments.tiles.begin(), attachments.tiles.end()}};
  for (const CachedRun& run : cache.runs()) {
    for (int32_t i = 0; i < run.tokens; ++i) batch.positions.push_back(run.first_position + i);
    batch.segment_offsets.push_back(batch.segment_offsets.back() + run.tokens);
  }
  return context_.tp.gather_tokens(infer(batch, &cache, attachments.reading)).wait();
}

}  // namespace bevatron
