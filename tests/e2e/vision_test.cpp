// Image models from files to answers, on several processes.

#include <gtest/gtest.h>

#include "checkpoint/checkpoint.h"
#include "e2e/workspace.h"
#include "formats/open.h"
#include "support/images.h"

namespace bevatron::test {
namespace {

/// Twelve dialogues with no, one or two images of several shapes.
class VisionRun : public ::testing::Test {
 protected:
  VisionRun() {
    std::string records;
    for (int number = 0; number < 12; ++number) {
      work.write(fmt::format("{}.png", number), png_file(10 + 3 * number, 30 - number, number));
      const std::array images{fmt::format(R"("image": "{}.png",)", number),
                              fmt::format(R"("image": ["0.png", "{}.png"],)", number),
                              std::string()};
      records += fmt::format(
          R"({}{{{} "conversations": [{{"from": "human", "value": "What is {}?"}},)"
          R"({{"from": "gpt", "value": "It is {}."}}]}})",
          number == 0 ? "[" : ",", images.at(number % 3), number, std::string(number + 1, 'x'));
    }
    work.write("records.json", records + "]");
    succeed("bevatron preprocess --input records.json --image-folder . --output-prefix images");
  }

  Outcome succeed(const std::string& command) const {
    Outcome outcome = work.run(command);
    EXPECT_EQ(outcome.status, 0) << command << '\n' << outcome.err;
    return outcome;
  }

  static std::string command(std::string_view name, std::string_view flags) {
    return fmt::format(
        "bevatron train --data-path images --tokenizer-type ByteTokenizer --sft-template plain "
        "--vision-model-type internvit --vision-num-layers 2 --vision-hidden-size 12 "
        "--vision-num-attention-heads 3 --img-h 8 --img-w 8 --patch-dim 2 --pixel-shuffle "
        "--disable-vision-class-token --use-tiling --max-num-tiles 2 --use-thumbnail "
        "--use-tile-tags --decoder-seq-length 160 --num-layers 2 --hidden-size 16 "
        "--num-attention-heads 2 --position-embedding-type rope --micro-batch-size 1 "
        "--global-batch-size 4 --train-iters 4 --lr 0.003 --eval-iters 0 --threads 1 "
        "--metrics-file {}.jsonl {}",
        name, flags);
  }

  Metrics train(std::string_view name, std::string_view flags) const {
    succeed(command(name, flags));
    return work.metrics(name);
  }

  /// The bytes of each tensor in a checkpoint, as stored.
  std::map<std::string, std::string> tensors_in(const Path& folder) const {
    const auto checkpoint = open_best_checkpoint(work / folder, {});
    std::map<std::string, std::string> tensors;
    for (const std::string& name : checkpoint->tensor_names()) {
      const auto [shape, dtype] = checkpoint->find(name).value();
      const TensorPiece piece{name, shape, 0, 0, Tensor::on_host(dtype, shape)};
      checkpoint->read({&piece, 1});
      tensors[name].assign(reinterpret_cast<const char*>(piece.values.address()),
                           piece.values.byte_count());
    }
    return tensors;
  }

  Workspace work;
};

constexpr std::string_view kEightRanks =
    "--nproc 8 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 "
    "--sequence-parallel --use-distributed-optimizer ";

TEST_F(VisionRun, EightRanksMatchOneAndResumeOnIt) {
  const Metrics expected = train("one", "");
  const std::string saving = "--save run --load run --save-interval 2 ";
  train("moved", saving + std::string(kEightRanks) + "--exit-interval 2");
  expect_same_training(train("moved", saving), expected, 1e-4);
}

TEST_F(VisionRun, FrozenPartsKeepTheirBitsThroughSavingAndResuming) {
  const std::string frozen =
      "--bf16 --freeze-ViT --freeze-LM --save-interval 1 --save run --load run ";
  train("frozen", frozen + "--exit-interval 1");
  train("frozen", frozen + std::string(kEightRanks));
  const auto first = tensors_in("run/iter_0000001");
  const auto last = tensors_in("run/iter_0000004");
  ASSERT_EQ(first.size(), last.size());
  for (const auto& [name, bytes] : first) {
    const bool trains = name.find("projector.") != std::string::npos;
    EXPECT_EQ(bytes != last.at(name), trains) << name;
    EXPECT_TRUE(trains || !name.starts_with("adam_")) << name;
  }
  succeed("bevatron inspect run");

  const Outcome thawed = work.run(command("thawed", "--load run"));
  EXPECT_EQ(thawed.status, 2);
  EXPECT_TRUE(mentions(thawed.err, {"--freeze-ViT", "--finetune"}));
  train("thawed", "--load run --finetune");
}

TEST_F(VisionRun, GenerationNeedsOnlyTheCheckpointAndSaysWhatDoesNotFit) {
  train("one", "--save run --save-interval 4 --train-iters 1");
  const std::string ask = "bevatron generate --load run --prompt Why --logits-file logits --image ";
  const auto logits_for = [&](const char* image) {
    succeed(ask + image + " --tokens 1");
    return contents_of(work / "logits");
  };
  EXPECT_EQ(logits_for("1.png"), logits_for("1.png"));
  EXPECT_NE(logits_for("1.png"), logits_for("2.png"));
  EXPECT_TRUE(mentions(succeed(ask + "1.png --tokens 500").err, {"the answer ends here"}));
  EXPECT_TRUE(mentions(work.run(ask + "0.png 0.png 0.png 0.png").err, {"sees only 160"}));
  EXPECT_TRUE(mentions(work.run(ask + "records.json").err, {"records.json"}));

  work.train("text", "--save text --save-interval 1 --train-iters 1");
  EXPECT_TRUE(mentions(work.run("bevatron generate --load text --prompt Why --image 1.png").err,
                       {"--image", "no vision tower"}));
}

}  // namespace
}  // namespace bevatron::test
