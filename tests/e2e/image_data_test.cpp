#include <nlohmann/json.hpp>

#include <set>
#include <sstream>

#include "base/json.h"
#include "e2e/workspace.h"
#include "support/images.h"

namespace bevatron::test {
namespace {

constexpr std::string_view kData =
    "--data-path set --dataloader-type external --decoder-seq-length 48 --vision-model-type clip "
    "--img-h 8 --img-w 8 --patch-dim 4 --use-tiling --max-num-tiles 2 --use-thumbnail "
    "--tokenizer-type ByteTokenizer --sft-template plain --vision-num-layers 1 "
    "--vision-hidden-size 8 --vision-num-attention-heads 2 --num-layers 2 --hidden-size 16 "
    "--num-attention-heads 2 --micro-batch-size 1 --global-batch-size 4 --train-iters 4 --lr 0.01 "
    "--eval-interval 2 --eval-iters 1 --threads 1";

/// Sixteen samples to train on and eight to validate with, each of which has its own answer.
class ImageWorkspace : public Workspace {
 public:
  explicit ImageWorkspace(const std::set<int>& broken = {}) {
    std::string records;
    for (int at = 0; at < 24; ++at) {
      const std::string image = png_file(6 + 3 * (at % 4), 7, at);
      write(fmt::format("{}.png", at), broken.contains(at) ? image.substr(0, 60) : image);
      records += fmt::format(
          R"({{"image": "{}.png", "conversations": [{{"from": "human", "value": "?"}}, )"
          R"({{"from": "gpt", "value": "{}"}}]}})"
          "\n",
          at, static_cast<char>('a' + at));
    }
    write("records.jsonl", records);
    invoke("preprocess --input records.jsonl --image-folder . --output-prefix set --split 2,1");
  }

  Outcome invoke(const std::string& arguments) const {
    Outcome outcome = run("bevatron " + arguments);
    EXPECT_EQ(outcome.status, 0) << arguments << "\n" << outcome.err;
    return outcome;
  }

  Outcome train_images(std::string_view name, std::string_view flags) const {
    return invoke(fmt::format("train {} --metrics-file {}.jsonl {}", kData, name, flags));
  }

  /// The answer of each sample, in the order of training.
  std::string answers(std::string_view flags) const {
    std::istringstream lines(invoke(fmt::format("batches {} --json {}", kData, flags)).out);
    std::string letters;
    for (std::string line; std::getline(lines, line);) {
      const Json batch = Json::parse(line);
      for (const Json& row : batch["tokens"]) letters += row[row.size() - 2].get<char>();
    }
    return letters;
  }
};

TEST(ImageData, ResumesOnOtherLayoutsAndWorkersWithNothingSkippedOrRepeated) {
  const ImageWorkspace space;
  const std::string order = space.answers("--world-size 2");
  EXPECT_EQ(std::set(order.begin(), order.end()).size(), 16);
  EXPECT_NE(space.answers("--seed 1"), order);
  space.train_images("whole", "--num-workers 0");
  for (const int ranks : {1, 4}) {
    const std::string name = fmt::format("dp{}", ranks);
    const std::string saving =
        fmt::format("--save {0} --load {0} --save-interval 2 --dataloader-save {0}/loader", name);
    space.train_images(name, saving + " --nproc 2 --exit-interval 2");
    EXPECT_EQ(space.answers(fmt::format("{} --resumed --world-size {}", saving, ranks)),
              order.substr(8));
    const Outcome resumed =
        space.train_images(name, fmt::format("{} --nproc {} --num-workers 3", saving, ranks));
    EXPECT_FALSE(mentions(resumed.err, {"warning"})) << resumed.err;
    expect_same_training(space.metrics(name), space.metrics("whole"), 1e-5);
  }
  space.write("set/.nv-meta/split.yaml", "split_parts: {train: [val-000000.tar]}\n");
  EXPECT_TRUE(mentions(
      space.train_images("changed", "--load dp1 --dataloader-save dp1/loader --new-data").out,
      {"no step is left"}));
}

TEST(ImageData, ValidatesOnTheSameSamplesEachTime) {
  const ImageWorkspace space;
  space.train_images("still", "--lr 0");
  const Metrics metrics = space.metrics("still");
  ASSERT_GE(metrics.validations.size(), 2);
  for (const MetricsLine& line : metrics.validations) {
    EXPECT_EQ(line.at("valid_loss"), metrics.validations[0].at("valid_loss"));
  }
}

TEST(ImageData, AllStagesSkipTheSameBrokenImagesAndEachReplicaNamesItsOwn) {
  const ImageWorkspace space({0, 2, 3, 5, 1});
  space.train_images("one", "--save saved --save-interval 4");
  const Outcome split = space.train_images("split", "--nproc 4 --pipeline-model-parallel-size 2");
  expect_same_training(space.metrics("split"), space.metrics("one"), 1e-5);
  const auto all_named = [](const std::string& text) {
    return mentions(text, {"tar/000000000", "tar/000000002", "tar/000000003", "tar/000000005"});
  };
  EXPECT_TRUE(all_named(split.err));

  const Outcome inspected = space.run("bevatron inspect set");
  EXPECT_EQ(inspected.status, 1);
  EXPECT_TRUE(all_named(inspected.out));
  // Seven good samples, each an answer and its end.
  EXPECT_TRUE(
      mentions(space.invoke("eval --load saved --data-path set --json").out, {R"("tokens": 14)"}));
}

TEST(ImageData, InspectsAnImageAndRefusesFlagsThatCannotWork) {
  const ImageWorkspace space;
  EXPECT_TRUE(mentions(space
                           .invoke("inspect 3.png --json --img-h 8 --img-w 8 --use-tiling "
                                   "--max-num-tiles 6 --use-thumbnail")
                           .out,
                       {R"("cols":2,"rows":1)", R"("num_tiles":3)"}));
  const auto refusal = [&](std::string_view flags) {
    const Outcome outcome = space.run(fmt::format("bevatron train {} {}", kData, flags));
    EXPECT_EQ(outcome.status, 2) << flags;
    return outcome.err;
  };
  EXPECT_TRUE(mentions(refusal("--decoder-seq-length 15"), {"must exceed the 15 tokens"}));
  EXPECT_TRUE(mentions(refusal("--img-w 16"), {"square tiles"}));
  EXPECT_TRUE(mentions(refusal("--data-path 1 set 2 set"), {"metadataset"}));
  EXPECT_TRUE(
      mentions(space.failure("--data-path set", 2), {"holds images", "--vision-model-type"}));
}

}  // namespace
}  // namespace bevatron::test
