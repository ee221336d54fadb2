#include "train/resume.h"

#include <algorithm>
#include <array>
#include <iterator>

#include "checkpoint/rectangles.h"
#include "formats/loading.h"
#include "formats/upcycling.h"

namespace bevatron {
namespace {

/// A line for each setting that differs and that either schedule makes use of.
std::string schedule_differences(const LrScheduleConfig& saved, const LrScheduleConfig& given) {
  std::string lines;
  const auto compare = [&](const char* what, auto field) {
    if (saved.*field == given.*field) return;
    if constexpr (std::is_arithmetic_v<std::remove_cvref_t<decltype(saved.*field)>>) {
      lines += fmt::format("\n  {}: saved {}, given {}", what, saved.*field, given.*field);
    } else if constexpr (requires { *(saved.*field); }) {
      const auto text = [](const auto& value) {
        return value ? fmt::format("{}", *value) : "none";
      };
      lines +=
          fmt::format("\n  {}: saved {}, given {}", what, text(saved.*field), text(given.*field));
    } else {
      lines += fmt::format("\n  {}", what);
    }
  };
  using C = LrScheduleConfig;
  compare("--lr", &C::max_lr);
  compare("--min-lr", &C::min_lr);
  compare("--decoupled-lr", &C::vocabulary_max_lr);
  compare("--decoupled-min-lr", &C::vocabulary_min_lr);
  compare("--lr-warmup-init", &C::initial_lr);
  compare("the warm-up in samples", &C::warmup_samples);
  compare("--lr-warmup-tokens", &C::warmup_tokens);
  compare("--lr-decay-style", &C::style);
  if (saved.style != DecayStyle::constant) {
    if (!saved.decay_tokens) {
      compare("the decay in samples (--lr-decay-iters, or else the run's length)",
              &C::decay_samples);
    }
    compare("--lr-decay-tokens", &C::decay_tokens);
  }
  if (saved.style == DecayStyle::wsd) {
    compare("the WSD decay in samples", &C::wsd_decay_samples);
    compare("--lr-wsd-decay-style", &C::wsd_style);
  }
  compare("--weight-decay", &C::end_weight_decay);
  compare("--weight-decay-incr-style", &C::weight_decay_style);
  if (saved.weight_decay_style != WeightDecayStyle::constant) {
    compare("--start-weight-decay", &C::start_weight_decay);
    compare("the weight decay's ramp in samples", &C::weight_decay_samples);
  }
  return lines;
}

/// The words after --optimizer.
std::string_view chosen_by(const UpdateRule& rule) {
  return rule.name == "muon_lion" ? "muon --muon-scalar-optimizer lion" : rule.name;
}

OptimizerProgress progress_to_restore(const TrainConfig& config, const CheckpointInfo& info) {
  if (!info.training->optimizer) {
    fail(
        "{} holds no optimizer state that can be resumed{}{}. --load it with --no-load-optim to "
        "go on with a fresh optimizer, or with --finetune to start a new run from its weights",
        info.folder.string(), info.optimizer_fault.empty() ? "" : ": ", info.optimizer_fault);
  }
  if (config.model.look_ahead.modules() > info.model.look_ahead.modules()) {
    fail<UsageError>(
        "{} holds no optimizer state for the new modules of --mtp-num-layers {}. Add "
        "--no-load-optim to go on with a fresh optimizer, or --finetune to start a new run from "
        "its weights",
        info.folder.string(), config.model.look_ahead.depths);
  }
  OptimizerProgress progress = *info.training->optimizer;
  if (&progress.rule() != config.optimizer.rule) {
    fail<UsageError>(
        "{} holds the state of --optimizer {}, but the run is given --optimizer {}. Keep the "
        "first, or add --no-load-optim to go on with a fresh optimizer",
        info.folder.string(), chosen_by(progress.rule()), chosen_by(*config.optimizer.rule));
  }
  if (config.load.schedule_conflict == ScheduleConflict::use_saved) return progress;
  const std::string differences = schedule_differences(progress.schedule, config.learning_rate);
  if (config.load.schedule_conflict == ScheduleConflict::refuse && !differences.empty()) {
    fail<UsageError>(
        "the learning-rate schedule differs from the one saved in {}:{}\nAdd "
        "--override-opt_param-scheduler to use the given one, or "
        "--use-checkpoint-opt_param-scheduler to keep the saved one",
        info.folder.string(), differences);
  }
  progress.schedule = config.learning_rate;
  return progress;
}

/// Takes over the saved run's place in the data and its randomness.
void continue_run(const TrainConfig& config, const CheckpointInfo& info, TrainingState& state) {
  const TrainingState& saved = *info.training;
  state.progress = saved.progress;
  if (config.load.own) state.origin = saved.origin;
  if (config.load.random_state) state.seed = saved.seed;
  if (saved.order && saved.order->cyclic == state.order->cyclic &&
      (saved.order->sharded == state.order->sharded || !saved.order->cyclic)) {
    state.order = saved.order;
  }
  if (config.skip_training) return;
  state.data = resume_history(info, config.load, state.data.value());
  if (state.epochs && state.epochs->first_iteration > saved.progress.iteration) {
    fail("{} is from before the records changed; name it with --load to go on from there",
         info.folder.string());
  }
  if (!saved.data && !config.load.new_data) {
    config.data_source->check_record(saved.progress.iteration);
  }
}

/// Cuts `pieces` down to the `rows` ids that a checkpoint with a smaller vocabulary has.
std::vector<TensorPiece> within_vocabulary(std::vector<TensorPiece> pieces, int64_t rows) {
  std::erase_if(pieces, [&](const TensorPiece& piece) {
    return has_vocabulary_rows(piece.name) && piece.row >= rows;
  });
  for (TensorPiece& piece : pieces) {
    if (!has_vocabulary_rows(piece.name)) continue;
    piece.logical_shape.rows = rows;
    piece.values = piece.values.slice_rows(0, std::min(piece.values.rows(), rows - piece.row));
  }
  return pieces;
}

void initialize_weights(Learner& learner, uint64_t seed) {
  learner.optimizer().initialize_masters(seed);
  learner.model().params().initialize_frozen(seed);
}

/// None without experts.
std::vector<TensorPiece> share_pieces(const Model& model) {
  if (model.ledger() == nullptr) return {};
  const Tensor& shares = model.ledger()->earlier_shares();
  return {{std::string(kExpertSharesName), shares.shape(), 0, 0, shares}};
}

/// Look-ahead's routers come last, and a run may have more or fewer of them than its checkpoint.
void read_expert_shares(const Checkpoint& checkpoint, const Model& model) {
  const auto stored = checkpoint.find(kExpertSharesName);
  if (!stored) return;
  std::vector<TensorPiece> pieces = share_pieces(model);
  for (TensorPiece& piece : pieces) {
    piece.logical_shape.rows = stored->shape.rows;
    piece.values = piece.values.slice_rows(0, std::min(piece.values.rows(), stored->shape.rows));
  }
  checkpoint.read(pieces);
}

/// What was frozen, or absent, has no optimizer state to go on with.
void expect_states(const Checkpoint& checkpoint, const std::vector<TensorPiece>& states) {
  for (const TensorPiece& piece : states) {
    if (checkpoint.find(piece.name)) continue;
    fail<UsageError>(
        "{} has no {}, so that weight was not trained there. Keep its run's --freeze-ViT and "
        "--freeze-LM, or add --finetune to start a new run from its weights",
        checkpoint.info().folder.string(), piece.name);
  }
}

void read_weights(const Checkpoint& checkpoint, const TrainConfig& config, Learner& learner,
                  Backend& backend) {
  const ModelSpec& saved = checkpoint.info().model;
  const bool has_new_rows = config.model.vocab_size > saved.vocab_size;
  const bool has_new_experts = config.model.has_experts() && !saved.has_experts();
  // What is not read over is new.
  if (has_more_parts(config.model, saved) || has_new_rows || has_new_experts)
    initialize_weights(learner, config.seed);
  if (config.model.adapter && !saved.adapter) learner.optimizer().initialize_masters(config.seed);
  const auto read = [&](std::vector<TensorPiece> pieces) {
    std::erase_if(pieces, [&](const auto& piece) { return lacks_part_of(saved, piece.name); });
    if (has_new_experts) upcycle(checkpoint, config.model, config.seed, backend, pieces);
    if (has_new_rows) pieces = within_vocabulary(std::move(pieces), saved.vocab_size);
    read_pieces(checkpoint, backend, pieces);
  };
  learner.optimizer().edit_held(StateKind::master, read);
  read(learner.model().params().frozen_pieces());
  read_packed(checkpoint, learner.model().params());
}

void read_states(const Checkpoint& checkpoint, const ModelSpec& model, Optimizer& optimizer,
                 Backend& backend) {
  const ModelSpec& saved = checkpoint.info().model;
  for (size_t index = 0; const std::string_view prefix : optimizer.rule().states) {
    optimizer.edit_held(rule_state(index++), [&](std::vector<TensorPiece> held) {
      std::vector<TensorPiece> pieces = with_prefix(prefix, std::move(held));
      if (model.vision) expect_states(checkpoint, pieces);
      std::erase_if(pieces, [&](const auto& piece) { return lacks_part_of(saved, piece.name); });
      if (model.vocab_size > saved.vocab_size)
        pieces = within_vocabulary(std::move(pieces), saved.vocab_size);
      read_pieces(checkpoint, backend, pieces);
    });
  }
}

}  // namespace

DataHistory resume_history(const CheckpointInfo& saved, const LoadConfig& load,
                           DataHistory survey) {
  const TrainingState& state = saved.training.value();
  const std::optional<DataHistory>& history = state.data ? state.data : load.assumed_history;
  if (!history || state.progress.samples == 0) return survey;
  const std::string differences = data_differences(*history, survey);
  if (differ_in(*history, survey, kLoaderFact)) {
    fail<UsageError>(
        "the run in {} had other data:{}\nGive it the loader that it had, which even --new-data "
        "cannot change. --finetune with another --save starts a new run from its weights",
        saved.folder.string(), differences);
  }
  if (!differences.empty() && !load.new_data) {
    fail<UsageError>(
        "the run in {} had other data:{}\nGive it the data that it had, or add --new-data to go on "
        "with this. A new run needs another --save, and with --finetune starts from these weights",
        saved.folder.string(), differences);
  }
  return continue_history(*history, std::move(survey), state.progress.samples);
}

TrainingState start_or_resume(const TrainConfig& config, const std::optional<DataHistory>& survey,
                              Learner& learner, Backend& backend, Mesh& mesh, const Log& log) {
  TrainingState fresh{.seed = config.seed,
                      .order = config.data.order,
                      .seq_length = config.schedule.seq_length,
                      .flags = config.flags,
                      .data = survey,
                      .per_token_loss = config.per_token_loss,
                      .implied = config.implied,
                      .precision = config.execution.dtype};
  fresh.epochs = config.data_source->traits().epochs;
  Optimizer& optimizer = learner.optimizer();
  if (config.load.candidates.empty()) {
    initialize_weights(learner, config.seed);
    optimizer.publish_weights();
    return fresh;
  }
  TrainingState state;
  const auto load = [&](const Checkpoint& checkpoint) {
    const CheckpointInfo& info = checkpoint.info();
    state = fresh;
    if (!config.load.own && config.save) state.origin = checkpoint.fingerprint();
    if (info.training && !config.load.weights_only) {
      continue_run(config, info, state);
      read_fp8_scales(checkpoint, backend, learner.model(), log);
      read_expert_shares(checkpoint, learner.model());
      const bool has_ended = !info.training->optimizer && config.schedule.finished(state.progress);
      if (config.load.optimizer && !config.skip_training && !has_ended) {
        learner.restore(progress_to_restore(config, info));
        read_states(checkpoint, config.model, optimizer, backend);
      }
    }
    read_weights(checkpoint, config, learner, backend);
  };
  load_first_intact(config.load.candidates, *mesh.world, log, load, config.model.adapter);
  optimizer.publish_weights();
  return state;
}

PiecesToSave pieces_to_save(Learner& learner, bool with_optimizer, Backend& backend,
                            const Mesh& mesh) {
  PiecesToSave pieces{.backend = &backend};
  const auto add = [&](std::string_view prefix, std::vector<TensorPiece> more) {
    std::ranges::move(with_prefix(prefix, std::move(more)), std::back_inserter(pieces.on_backend));
  };
  const Optimizer& optimizer = learner.optimizer();
  const auto add_state = [&](std::string_view prefix, StateKind kind) {
    optimizer.read_share(kind, [&](std::vector<TensorPiece> more) {
      if (optimizer.in_place(kind)) return add(prefix, std::move(more));
      // The device has no room for all of the widened copies.
      for (TensorPiece& piece : with_prefix(prefix, std::move(more))) {
        piece.values = backend.to_host(piece.values);
        pieces.on_host.push_back(std::move(piece));
      }
    });
  };
  add_state("", StateKind::master);
  if (!learner.model().adapter()) add("", learner.model().params().frozen_share());
  for (size_t index = 0; with_optimizer && index < optimizer.rule().states.size(); ++index)
    add_state(optimizer.rule().states[index], rule_state(index));
  const Fp8Scaling* fp8 = learner.model().fp8();
  if (fp8 != nullptr && mesh.tp->rank() == 0 && mesh.gradients->rank() == 0) {
    add(kFp8HistoryPrefix, fp8->pieces());
  }
  if (mesh.world->rank() == 0)
    std::ranges::move(share_pieces(learner.model()), std::back_inserter(pieces.on_host));
  return pieces;
}

}  // namespace bevatron
