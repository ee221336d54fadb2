#include "train/resume.h"

#include <array>

#include "checkpoint/rectangles.h"
#include "train/loading.h"

namespace bevatron {
namespace {

constexpr std::array kMoments{std::pair{StateKind::mean, kAdamMeanPrefix},
                              std::pair{StateKind::variance, kAdamVariancePrefix}};

/// A line for each setting that differs and that either schedule makes use of.
std::string schedule_differences(const LrScheduleConfig& saved, const LrScheduleConfig& given) {
  std::string lines;
  const auto compare = [&](const char* what, auto field) {
    if (saved.*field == given.*field) return;
    if constexpr (std::is_arithmetic_v<std::remove_cvref_t<decltype(saved.*field)>>) {
      lines += fmt::format("\n  {}: saved {}, given {}", what, saved.*field, given.*field);
    } else {
      lines += fmt::format("\n  {}", what);
    }
  };
  using C = LrScheduleConfig;
  compare("--lr", &C::max_lr);
  compare("--min-lr", &C::min_lr);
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

OptimizerProgress progress_to_restore(const TrainConfig& config, const CheckpointInfo& info) {
  if (!info.training->optimizer) {
    fail(
        "{} holds no optimizer state that can be resumed. Add --no-load-optim to go on with a "
        "fresh "
        "optimizer, or --finetune to start a new run from its weights",
        info.folder.string());
  }
  OptimizerProgress progress = *info.training->optimizer;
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
void continue_run(const TrainConfig& config, const TrainingState& saved, TrainingState& state,
                  const Log& log) {
  state.progress = saved.progress;
  if (!state.epochs && saved.seq_length != 0 && saved.seq_length != state.seq_length) {
    log.warn(
        "--seq-length is {} but was {}, so the samples differ and some text will repeat or be "
        "skipped",
        state.seq_length, saved.seq_length);
  }
  if (config.load.random_state && saved.seed != state.seed) {
    log.warn(
        "--seed is {} but was {}. The data is shuffled by the new seed; dropout keeps the old one "
        "unless --no-load-rng is given",
        state.seed, saved.seed);
    state.seed = saved.seed;
  }
  if (!saved.order) return;
  if (saved.order->cyclic == state.order->cyclic && saved.order->sharded == state.order->sharded) {
    state.order = saved.order;
  } else {
    log.warn(
        "--dataloader-type or --no-data-sharding differs from the saved run's, so some samples "
        "will repeat or be skipped");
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

}  // namespace

TrainingState start_or_resume(const TrainConfig& config, Learner& learner, Backend& backend,
                              Mesh& mesh, const Log& log) {
  TrainingState fresh{.seed = config.seed,
                      .order = config.data.order,
                      .seq_length = config.schedule.seq_length,
                      .flags = config.flags};
  if (config.instructions) fresh.epochs = config.instructions->layout;
  Optimizer& optimizer = learner.optimizer();
  if (config.load.candidates.empty()) {
    optimizer.initialize(config.seed);
    return fresh;
  }
  TrainingState state;
  load_first_intact(config.load.candidates, *mesh.world, log, [&](const Checkpoint& checkpoint) {
    const CheckpointInfo& info = checkpoint.info();
    state = fresh;
    std::vector<TensorPiece> pieces = optimizer.held_pieces(StateKind::master);
    if (info.training && !config.load.weights_only) {
      continue_run(config, *info.training, state, log);
      read_fp8_scales(checkpoint, backend, learner.model(), log);
      if (config.load.optimizer && !config.skip_training) {
        learner.restore(progress_to_restore(config, info));
        for (const auto& [kind, prefix] : kMoments) {
          const auto moments = with_prefix(prefix, optimizer.held_pieces(kind));
          pieces.insert(pieces.end(), moments.begin(), moments.end());
        }
      }
    }
    if (config.model.vocab_size > info.model.vocab_size) {
      optimizer.initialize(config.seed);  // What is not read over are the added rows.
      pieces = within_vocabulary(std::move(pieces), info.model.vocab_size);
    }
    read_pieces(checkpoint, backend, pieces);
  });
  optimizer.publish_weights();
  return state;
}

std::vector<TensorPiece> pieces_to_save(Learner& learner, bool with_optimizer, Backend& backend,
                                        const Mesh& mesh) {
  std::vector<TensorPiece> pieces;
  const auto add = [&](std::string_view prefix, std::vector<TensorPiece> more) {
    for (TensorPiece& piece : with_prefix(prefix, std::move(more))) {
      piece.values = backend.to_host(piece.values);
      pieces.push_back(std::move(piece));
    }
  };
  add("", learner.optimizer().share_pieces(StateKind::master));
  if (with_optimizer) {
    for (const auto& [kind, prefix] : kMoments) add(prefix, learner.optimizer().share_pieces(kind));
  }
  const Fp8Scaling* fp8 = learner.model().fp8();
  if (fp8 != nullptr && mesh.tp->rank() == 0 && mesh.dp->rank() == 0) {
    add(kFp8HistoryPrefix, fp8->pieces());
  }
  return pieces;
}

}  // namespace bevatron
