#pragma once

#include <map>
#include <string>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "train/learner.h"

namespace bevatron::test {

/// A small GPT-2, or a LLaMA with grouped queries, without dropout and at a constant learning rate.
TrainConfig small_gpt();
TrainConfig small_llama();
/// That LLaMA with most options of the layers, and with those that exclude them.
TrainConfig small_with_options();
TrainConfig small_with_other_options();

/// Rows of tokens, each the inputs and one more. Row n is sample n, repeated as needed.
class TextSource final : public BatchSource {
 public:
  explicit TextSource(std::vector<std::vector<int32_t>> text) : rows(std::move(text)) {}
  /// Random rows that fit `config`.
  explicit TextSource(const TrainConfig& config, int64_t count = 64);

  Sample sample(int64_t number) const override;

  std::vector<std::vector<int32_t>> rows;
  std::function<void(int64_t number, Sample&)> edit;  ///< Optional.
};

using NamedValues = std::map<std::string, std::vector<float>>;

/// One rank of a run, driven a step at a time.
struct Rig {
  Rig(const TrainConfig& run, Mesh& ranks, int threads = 1);

  StepRecord step(const BatchSource& source);
  double evaluate(const BatchSource& source);
  /// What this rank holds, as whole logical tensors with zeros where it holds nothing.
  NamedValues values(StateKind kind);

  TrainConfig config;
  Mesh& mesh;
  cpu::CpuBackend backend;
  Model model;
  Learner learner;
  Progress progress;
};

/// The largest difference, over the largest magnitude of `expected`.
double relative_error(const std::vector<float>& actual, const std::vector<float>& expected);

}  // namespace bevatron::test
