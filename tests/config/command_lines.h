#pragma once

#include <string>
#include <string_view>

#include "checkpoint/saver.h"
#include "config/configs.h"
#include "config/flags/words.h"
#include "support/files.h"
#include "support/messages.h"

namespace bevatron::test {

/// A complete, small training run. A flag that is added later wins.
inline constexpr std::string_view kSmallRun =
    "--num-layers 4 --hidden-size 96 --num-attention-heads 4 --seq-length 16 --micro-batch-size 2 "
    "--train-iters 10 --lr 1e-3 --mock-data --tokenizer-type ByteTokenizer ";

/// `line` is split at spaces.
inline Flags flags_of(std::string_view line, Command command = Command::train) {
  const std::vector<std::string_view> words = split_words(line);
  return {command, {words.begin(), words.end()}};
}

/// kSmallRun without `flag` and its value.
inline std::string small_run_without(std::string_view flag) {
  std::string line(kSmallRun);
  const size_t start = line.find(flag);
  return line.erase(start, line.find("--", start + 2) - start);
}

inline TrainConfig small_run(std::string_view more, int world_size = 1, const Log& log = {}) {
  return train_config(flags_of(std::string(kSmallRun).append(more)), world_size, log);
}

/// The text of the UsageError that `action` throws; fails the test if it throws none.
inline std::string usage_error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const UsageError& error) {
    return error.what();
  }
  ADD_FAILURE() << "expected a usage error";
  return "";
}

inline std::string refusal_of(std::string_view more, int world_size = 1) {
  return usage_error_of([&] { small_run(more, world_size); });
}

/// Saves the run's model, with all weights zero, as if it had come to `iteration`.
inline void save_run(const TrainConfig& run, const Path& folder, int64_t iteration) {
  std::vector<TensorPiece> pieces;
  std::vector<float> zeros(parameter_count(run.model));
  for (const LogicalTensor& tensor : logical_tensors(run.model)) {
    pieces.push_back({.name = tensor.name,
                      .logical_shape = tensor.shape,
                      .values = Tensor({}, zeros.data(), DType::f32, tensor.shape)});
  }
  const TrainingState state{.progress = {.iteration = iteration},
                            .seq_length = run.schedule.seq_length};
  const Mesh mesh;
  CheckpointSaver({.folder = folder}, *mesh.world, {})
      .save({.model = run.model, .tokenizer = run.tokenizer, .training = state}, pieces);
}

/// Of a TrainConfig or EvalConfig whose data is preprocessed text.
TextFiles text_files(const auto& config) {
  return dynamic_cast<const PreprocessedText&>(*config.data_source).files();
}

}  // namespace bevatron::test
