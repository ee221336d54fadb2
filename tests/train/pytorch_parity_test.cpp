// Against PyTorch in float64; tests/fixtures/decoders/make.py writes the expected values.

#include <gtest/gtest.h>

#include <cmath>

#include "checkpoint/safetensors.h"
#include "support/files.h"
#include "tensor/host.h"
#include "train/rig.h"

namespace bevatron::test {
namespace {

TrainConfig config_of(const std::string& name) {
  TrainConfig config = name == "gpt2" ? small_gpt() : small_llama();
  ModelSpec& model = config.model;
  model.hidden = 14;
  model.ffn_hidden = 22;
  model.vocab_multiple = 128;
  if (name == "llama") model.rotary.base = 500;
  if (name == "half_rotary") {
    model.kv_groups = 4;
    model.rotary.percent = 0.5;
    model.norm = {.kind = NormKind::layer, .zero_centered = true};
    model.activation = Activation::gelu_erf;
  }
  config.schedule.global_batch = 3;
  config.schedule.micro_batch = name == "llama" ? 1 : 3;
  return config;
}

class PyTorchParity : public ::testing::TestWithParam<std::string> {
 protected:
  PyTorchParity() {
    for (const TensorPiece& piece : rig.learner.optimizer().held_pieces(StateKind::master)) {
      copy_on_host(fixture.read("initial." + piece.name), piece.values);
    }
    const Tensor text = fixture.read("text");
    for (int64_t row = 0; row < text.rows(); ++row) {
      source.rows.emplace_back(text.data<int32_t>(row), text.data<int32_t>(row) + text.cols());
    }
  }

  std::vector<float> expected(const std::string& name) const {
    const Tensor tensor = fixture.read(name);
    return {tensor.values<float>().begin(), tensor.values<float>().end()};
  }

  void step_and_compare(int64_t step, double tolerance) {
    const StepRecord record = rig.step(source);
    const Tensor history = fixture.read("loss_and_norm");
    EXPECT_NEAR(record.loss / element(history, step, 0), 1, tolerance) << "step " << step;
    EXPECT_NEAR(record.grad_norm / element(history, step, 1), 1, tolerance) << "step " << step;
  }

  SafetensorsReader fixture{source_path("tests/fixtures/decoders") / (GetParam() + ".safetensors")};
  Mesh mesh;
  Rig rig{config_of(GetParam()), mesh};
  TextSource source{rig.config, 0};
};

TEST_P(PyTorchParity, LossAndEveryGradient) {
  step_and_compare(0, 1e-4);
  const NamedValues gradients = rig.values(StateKind::gradient);
  EXPECT_EQ(3 * gradients.size() + 2, fixture.entries().size());
  for (const LogicalTensor& tensor : logical_tensors(rig.config.model)) {
    const std::vector<float>& actual = gradients.at(tensor.name);
    if (tensor.name.ends_with("key.bias")) {  // The softmax ignores it: its true gradient is zero.
      for (const float value : actual) EXPECT_LT(std::abs(value), 1e-7) << tensor.name;
    } else {
      EXPECT_LT(relative_error(actual, expected("gradient." + tensor.name)), 1e-4) << tensor.name;
    }
  }
}

TEST_P(PyTorchParity, TwentyAdamSteps) {
  for (int64_t step = 0; step < 20; ++step) step_and_compare(step, 1e-3);
  for (const auto& [name, actual] : rig.values(StateKind::master)) {
    EXPECT_LT(relative_error(actual, expected("final." + name)), 1e-3) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(Decoders, PyTorchParity, ::testing::Values("gpt2", "llama", "half_rotary"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace bevatron::test
