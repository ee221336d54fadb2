// Against values from Megatron's own legacy model. Its weights arrive as a checkpoint of its own
// form, so this also covers their import.

#include <gtest/gtest.h>

#include <cmath>

#include "checkpoint/safetensors.h"
#include "formats/open.h"
#include "formats/torch/torch_writer.h"
#include "support/files.h"
#include "tensor/host.h"
#include "train/retro_rig.h"

namespace bevatron::test {
namespace {

constexpr double kTolerance = 1e-5;

/// The tensors whose names start with `prefix`, as Megatron would have saved them.
std::unique_ptr<Checkpoint> as_checkpoint(const SafetensorsReader& reference,
                                          const std::string& prefix, const Path& folder) {
  TorchWriter writer;
  Pickled::Entries model;
  for (const SafetensorsEntry& entry : reference.entries()) {
    if (!entry.name.starts_with(prefix)) continue;
    model.emplace_back(entry.name.substr(prefix.size()),
                       writer.tensor(DType::f32, entry.dims, [&](const TorchWriter::Sink& sink) {
                         sink(reference.read(entry.name));
                       }));
  }
  const Pickled arguments = Pickled::arguments({{"num_layers", 9},
                                                {"hidden_size", 16},
                                                {"num_attention_heads", 2},
                                                {"max_position_embeddings", 16},
                                                {"position_embedding_type", "rope"},
                                                {"rotary_percent", 0.5},
                                                {"apply_layernorm_1p", true},
                                                {"hidden_dropout", 0.0},
                                                {"attention_dropout", 0.0},
                                                {"retro_add_retriever", true},
                                                {"retro_chunk_length", 4},
                                                {"retro_encoder_hidden_dropout", 0.0},
                                                {"retro_encoder_attention_dropout", 0.0}});
  create_folder(folder / "mp_rank_00");
  writer.write(
      folder / "mp_rank_00/model_optim_rng.pt",
      Pickled::dict(
          {{"args", arguments}, {"checkpoint_version", 3.0}, {"model", Pickled::dict(model)}}));
  return open_checkpoint(folder, Log());
}

std::vector<int32_t> ids_of(const Tensor& rows, int64_t sample) {
  const auto ids = rows.values<int64_t>();
  const auto own = ids.subspan(sample * ids.size() / 2, ids.size() / 2);
  return {own.begin(), own.end()};
}

double largest_difference(const std::vector<float>& actual, const std::vector<float>& expected) {
  const auto magnitude = [](float value) { return std::abs(value); };
  return relative_error(actual, expected) * std::abs(std::ranges::max(expected, {}, magnitude));
}

class RetroReference : public ::testing::TestWithParam<std::pair<std::string, double>> {};

TEST_P(RetroReference, LogitsLossAndGradients) {
  SKIP_WITHOUT_SHARED();
  const auto& [name, gate] = GetParam();
  const SafetensorsReader reference(shared_path("reference/retro/tiny.safetensors"));
  const TempFolder folder;
  const auto weights = as_checkpoint(reference, "weight.", folder / "weights");
  TrainConfig config = small_gpt();
  config.model = weights->info().model;
  config.model.retro->attention_gate = gate;
  config.schedule.global_batch = 2;
  Mesh mesh;
  Rig rig(config, mesh);
  weights->read(rig.learner.optimizer().held_pieces(StateKind::master));

  const Tensor text = reference.read(name + ".text");
  TextSource source({ids_of(text, 0), ids_of(text, 1)});
  source.edit = [&, name = name](int64_t number, Sample& sample) {
    sample.neighbours.tokens = ids_of(reference.read(name + ".neighbor_tokens"), number);
    if (name != "sft") return;
    sample.neighbours.prompt_length = number == 0 ? 9 : 6;  // The shorter makes chunks of 16 - 6.
    sample.loss_mask = values_of(reference.read("sft.loss_mask").slice_rows(number, 1));
  };
  const double logit_error =
      largest_difference(values_of(rig.model.whole().logits(microbatch_of(source, 0, 2))),
                         values_of(reference.read(name + ".logits")));
  RecordProperty("logit_error", fmt::format("{:.1e}", logit_error));
  EXPECT_LT(logit_error, kTolerance);
  EXPECT_NEAR(rig.step(source).loss, element(reference.read(name + ".loss"), 0), kTolerance);
  if (name != "base") return;

  const auto gradients = as_checkpoint(reference, "base.grad.", folder / "gradients");
  double worst = 0;
  for (const TensorPiece& piece : rig.learner.optimizer().held_pieces(StateKind::gradient)) {
    TensorPiece expected = piece;
    expected.values = Tensor::on_host(DType::f32, piece.values.shape());
    gradients->read({&expected, 1});
    const double error = largest_difference(values_of(piece.values), values_of(expected.values));
    EXPECT_LT(error, kTolerance) << piece.name;
    worst = std::max(worst, error);
  }
  RecordProperty("gradient_error", fmt::format("{:.1e}", worst));
}

INSTANTIATE_TEST_SUITE_P(Cases, RetroReference,
                         ::testing::Values(std::pair{"base", 1.0}, std::pair{"gate0", 0.0},
                                           std::pair{"ragged", 0.5}, std::pair{"sft", 1.0}),
                         [](const auto& test) { return test.param.first; });

}  // namespace
}  // namespace bevatron::test
