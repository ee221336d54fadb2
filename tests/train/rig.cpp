#include "train/rig.h"

#include <cmath>
#include <numeric>

#include "data/sources/mock_source.h"
#include "tensor/host.h"

namespace bevatron::test {

TrainConfig small_gpt() {
  TrainConfig config;
  config.data_source = mock_source({1, 0, 0});
  config.model = {.layers = 2,
                  .hidden = 16,
                  .ffn_hidden = 24,
                  .heads = 4,
                  .kv_groups = 4,
                  .head_size = 8,
                  .vocab_size = 37,
                  .vocab_multiple = 1,
                  .max_positions = 11,
                  .hidden_dropout = 0,
                  .attention_dropout = 0,
                  .init_std = 0.2};
  config.schedule = {.micro_batch = 2, .global_batch = 8, .seq_length = 11};
  config.learning_rate = {.max_lr = 1e-2,
                          .style = DecayStyle::constant,
                          .start_weight_decay = 0.1,
                          .end_weight_decay = 0.1};
  config.optimizer = {.settings = {0.9, 0.95, 1e-5}, .bucket_elements = 700};
  config.schedule.train_iters = 1;
  return config;
}

TrainConfig small_llama() {
  TrainConfig config = small_gpt();
  ModelSpec& model = config.model;
  model.kv_groups = 2;
  model.positions = PositionKind::rotary;
  model.norm.kind = NormKind::rms;
  model.activation = Activation::swiglu;
  model.linear_bias = model.qkv_bias = model.tied_output = false;
  return config;
}

TrainConfig small_with_options() {
  TrainConfig config = small_llama();
  ModelSpec& model = config.model;
  model.norm.zero_centered = model.qk_norm = model.attention_gate = true;
  model.norm_placement = NormPlacement::both;
  model.activation = Activation::geglu_tanh;
  model.softmax = SoftmaxKind::learnable;
  model.attention_window = 4;
  model.layers_without_window = LayerSet::every(model.layers, 2);
  model.rotary.yarn = {.factor = 4, .original_positions = 8, .amplitude = 1.2};
  model.window_rotary = {.base = 30};
  model.attention_scale = 0.7;
  model.attention_soft_cap = 2;
  model.logit_soft_cap = 3;
  model.embedding_multiplier = 4;
  model.untrained_id = 5;
  return config;
}

TrainConfig small_with_other_options() {
  TrainConfig config = small_llama();
  ModelSpec& model = config.model;
  model.wide_qk_norm = model.parallel_branches = true;
  model.norm_placement = NormPlacement::after;
  model.softmax = SoftmaxKind::off_by_one;
  model.output_bias = OutputBias::present;
  model.layers_without_rotary = LayerSet::every(model.layers, 2);
  model.rotary.dynamic = {.factor = 3, .original_positions = 5};
  model.residual_multiplier = 0.4;
  model.logit_multiplier = 0.5;
  return config;
}

TextSource::TextSource(const TrainConfig& config, int64_t count) {
  for (int64_t row = 0; row < count; ++row) {
    auto& text = rows.emplace_back();
    for (int64_t i = 0; i <= config.schedule.seq_length; ++i) {
      text.push_back(random_bits(RandomKey{}.with(row), i) % config.model.vocab_size);
    }
  }
}

Sample TextSource::sample(int64_t number) const {
  const std::vector<int32_t>& text = rows[number % rows.size()];
  Sample sample{{text.begin(), text.end() - 1},
                {text.begin() + 1, text.end()},
                std::vector<int32_t>(text.size() - 1),
                std::vector<float>(text.size() - 1, 1)};
  std::iota(sample.positions.begin(), sample.positions.end(), 0);
  if (edit) edit(number, sample);
  return sample;
}

Rig::Rig(const TrainConfig& run, Mesh& ranks, int threads)
    : config(run),
      mesh(ranks),
      backend(threads),
      model(config.model, config.execution, backend, mesh, config.optimizer.buckets()),
      learner(config, model, backend, mesh) {
  learner.optimizer().initialize(config.seed);
  model.params().initialize_frozen(config.seed);
  model.seed_dropout(config.seed);
}

StepRecord Rig::step(const BatchSource& source) {
  const RunSchedule& schedule = config.schedule;
  const BatchRequest request =
      batch_request(model, mesh, progress.samples, schedule.global_batch, schedule.micro_batch);
  const StepRecord record = learner.step(progress, {schedule.global_batch, schedule.seq_length},
                                         load_microbatches(source, request));
  progress = record.progress;
  return record;
}

double Rig::evaluate(const BatchSource& source) {
  const RunSchedule& schedule = config.schedule;
  return bevatron::evaluate(
             model, backend, mesh, source,
             batch_request(model, mesh, 0, schedule.global_batch, schedule.micro_batch), 1,
             [](int64_t) { return true; })
      ->score.loss;
}

NamedValues Rig::values(StateKind kind) {
  NamedValues found;
  for (const TensorPiece& piece : learner.optimizer().held_pieces(kind)) {
    std::vector<float>& whole = found[piece.name];
    whole.resize(piece.logical_shape.count());
    copy_on_host(piece.values, Tensor::borrow(std::span(whole))
                                   .reshape(piece.logical_shape)
                                   .slice_rows(piece.row, piece.values.rows())
                                   .slice_cols(piece.col, piece.values.cols()));
  }
  return found;
}

double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  double error = actual.size() == expected.size() ? 0 : NAN;
  double largest = 0;
  for (size_t i = 0; i < expected.size() && !std::isnan(error); ++i) {
    const double difference = std::abs(actual[i] - expected[i]);
    if (!(difference <= error)) error = difference;
    largest = std::max<double>(largest, std::abs(expected[i]));
  }
  return error == 0 ? 0 : error / largest;
}

}  // namespace bevatron::test
