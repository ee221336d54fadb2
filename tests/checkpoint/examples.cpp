#include "checkpoint/examples.h"

#include <algorithm>
#include <fstream>

#include "base/random.h"
#include "checkpoint/folders.h"
#include "tensor/host.h"

namespace bevatron::test {

ModelSpec small_gpt2() {
  return {.layers = 2,
          .hidden = 8,
          .ffn_hidden = 32,
          .heads = 2,
          .kv_groups = 2,
          .head_size = 4,
          .vocab_size = 257,
          .max_positions = 16};
}

ModelSpec small_llama() {
  return {.layers = 2,
          .hidden = 8,
          .ffn_hidden = 12,
          .heads = 4,
          .kv_groups = 2,
          .head_size = 2,
          .vocab_size = 21,
          .max_positions = 16,
          .positions = PositionKind::rotary,
          .rotary = {.base = 500000, .llama3 = Llama3Scaling{.factor = 32}},
          .norm = {.kind = NormKind::rms, .epsilon = 1e-6},
          .activation = Activation::swiglu,
          .linear_bias = false,
          .qkv_bias = false,
          .tied_output = false,
          .hidden_dropout = 0,
          .attention_dropout = 0.25,
          .init_std = 0.006};
}

CheckpointInfo run_at(int64_t iteration, const ModelSpec& model) {
  const LrScheduleConfig schedule{.max_lr = 0.1 + 0.2,
                                  .min_lr = 5e-324,
                                  .initial_lr = 1e-7,
                                  .warmup_samples = 100.0 / 3,
                                  .decay_samples = 4000,
                                  .style = DecayStyle::wsd,
                                  .wsd_decay_samples = 400,
                                  .wsd_style = WsdDecayStyle::cosine,
                                  .start_weight_decay = 0.05,
                                  .end_weight_decay = 0.1,
                                  .weight_decay_samples = 5000,
                                  .weight_decay_style = WeightDecayStyle::linear};
  const OptimizerProgress optimizer{.steps = iteration - 1,
                                    .schedule = schedule,
                                    .schedule_position = {8 * (iteration - 1), 3, 2},
                                    .loss_scale = LossScaleState{0x1p32, 7, -1},
                                    .adam = AdamSettings{0.8, 0.95, 1e-9}};
  return {.model = model,
          .tokenizer =
              TokenizerSpec{.kind = TokenizerKind::null, .null_vocab_size = model.vocab_size - 1},
          .training = TrainingState{.progress = {iteration, 8 * iteration, 128 * iteration, 24},
                                    .optimizer = optimizer,
                                    .seed = 0xFFFF'FFFF'FFFF'FFF1,
                                    .order = LoaderOrder{true, false, 2, 4},
                                    .seq_length = 16,
                                    .flags = {"--data-path", "a \"b\"\né"}}};
}

double known_value(std::string_view name, int64_t iteration, int64_t row, int64_t col) {
  const RandomKey key = RandomKey().with(name).with(iteration).with(row);
  return (static_cast<int>(random_bits(key, col) % 255) - 127) / 64.0;
}

TensorPiece known_tensor(const std::string& name, Shape shape, int64_t iteration, DType dtype) {
  const Tensor values = Tensor::on_host(dtype, shape);
  for (int64_t row = 0; row < shape.rows; ++row) {
    for (int64_t col = 0; col < shape.cols; ++col) {
      set_element(values, row, col, known_value(name, iteration, row, col));
    }
  }
  return {name, shape, 0, 0, values};
}

std::vector<TensorPiece> known_state(const CheckpointInfo& info) {
  std::vector<std::string_view> prefixes{""};
  if (info.training && info.training->optimizer) {
    prefixes.insert(prefixes.end(), {kAdamMeanPrefix, kAdamVariancePrefix});
  }
  std::vector<TensorPiece> pieces;
  for (const LogicalTensor& tensor : logical_tensors(info.model)) {
    for (const std::string_view prefix : prefixes) {
      pieces.push_back(known_tensor(std::string(prefix) + tensor.name, tensor.shape,
                                    info.training ? info.training->progress.iteration : 0));
    }
  }
  return pieces;
}

TensorPiece part_of(const TensorPiece& whole, int64_t row, int64_t col, Shape shape) {
  return {whole.name, whole.logical_shape, row, col,
          whole.values.slice_rows(row, shape.rows).slice_cols(col, shape.cols)};
}

::testing::AssertionResult holds(const Checkpoint& checkpoint,
                                 const std::vector<TensorPiece>& expected) {
  std::vector<TensorPiece> actual = expected;
  for (TensorPiece& piece : actual) {
    // The same stride as the expected values, so that both kinds of target are tried.
    const Tensor like = piece.values;
    const Tensor storage = Tensor::on_host(like.dtype(), {like.rows(), like.row_stride()});
    std::ranges::fill(storage.bytes(), std::byte{0xFF});
    piece.values = storage.slice_cols(0, like.cols());
  }
  checkpoint.read(actual);
  for (size_t i = 0; i < expected.size(); ++i) {
    for (int64_t row = 0; row < expected[i].values.rows(); ++row) {
      for (int64_t col = 0; col < expected[i].values.cols(); ++col) {
        const double value = element(actual[i].values, row, col);
        if (value == element(expected[i].values, row, col)) continue;
        return ::testing::AssertionFailure()
               << expected[i].name << " has " << value << " at " << row << ", " << col;
      }
    }
  }
  return ::testing::AssertionSuccess();
}

std::string listing(const Path& folder) {
  std::string names;
  for (const Path& entry : list_folder(folder)) {
    names += (names.empty() ? "" : " ") + entry.filename().string();
  }
  return names;
}

void flip_byte(const Path& file, int64_t offset) {
  std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = stream.seekg(offset, offset < 0 ? std::ios::end : std::ios::beg).get();
  ASSERT_TRUE(stream.seekp(-1, std::ios::cur).put(static_cast<char>(byte ^ 2)).flush());
}

std::string damage_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const DamagedCheckpoint& damage) {
    return damage.what();
  }
  ADD_FAILURE() << "no damage was reported";
  return {};
}

}  // namespace bevatron::test
