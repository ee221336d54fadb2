// Models on their way between layouts and formats.

#include <map>

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

class Exchange : public ::testing::Test, protected Workspace {
 protected:
  Exchange() { train("first", fmt::format("{} --save first --save-interval 8", kLlama)); }

  std::string output_of(const std::string& words) const {
    const Outcome outcome = run("bevatron " + words);
    EXPECT_EQ(outcome.status, 0) << words << "\n" << outcome.err;
    return outcome.out;
  }
};

// A shard holds a part of the gate and a part of the up matrix, which are easily mixed up.
TEST_F(Exchange, SwigluKeepsItsWeightsAndLogitsThroughTensorParallelismAndExport) {
  const std::string still = "--load first --finetune --lr 0 --train-iters 3";
  expect_same_training(train("split", still + " --save split --save-interval 3 --nproc 2 "
                                              "--tensor-model-parallel-size 2"),
                       train("whole", still), 1e-5);
  output_of("convert --load first --save first-hf --to hf");
  output_of("convert --load split --save shards --to megatron --tensor-model-parallel-size 2");
  output_of("convert --load shards --save split-hf --to hf --tokenizer-type ByteTokenizer");
  EXPECT_TRUE(contents_of(path() / "split-hf/model.safetensors") ==
              contents_of(path() / "first-hf/model.safetensors"));

  for (const char* model : {"first", "split-hf"}) {
    output_of(fmt::format(
        "generate --load {0} --prompt the --tokens 4 --temperature 0 --logits-file {0}.logits",
        model));
  }
  EXPECT_TRUE(contents_of(path() / "split-hf.logits") == contents_of(path() / "first.logits"));
}

TEST_F(Exchange, ARefusalAdvisesExactlyTheFormatsThatWork) {
  int refusals = 0;
  for (const std::string option :
       {"--parallel-residual", "--squared-relu --normalization RMSNorm"}) {
    train("odd", option + " --save odd --save-interval 8");
    std::map<std::string, Outcome> outcomes;
    for (const std::string format : {"hf", "megatron", "native", "gguf", "peft"})
      outcomes[format] = run("rm -rf out; bevatron convert --load odd --save out --to " + format);
    for (const auto& [format, outcome] : outcomes) {
      if (outcome.status == 0) continue;
      ++refusals;
      const size_t advice = outcome.err.rfind("\nUse ");
      ASSERT_NE(advice, std::string::npos) << outcome.err;
      for (const std::string other : {"hf", "megatron", "native"}) {
        EXPECT_EQ(outcome.err.find("--to " + other, advice) != std::string::npos,
                  outcomes[other].status == 0)
            << other << " after " << outcome.err;
      }
    }
    std::filesystem::remove_all(path() / "odd");
  }
  EXPECT_EQ(refusals, 7);
}

TEST_F(Exchange, EveryCommandNamesATensorThatTheModelLacks) {
  output_of("convert --load first --save hf --to hf");
  std::string bytes = contents_of(path() / "hf/model.safetensors");
  const std::string tensor = "layers.3.mlp.up_proj.weight";
  bytes.replace(bytes.find(tensor), tensor.size(), "layers.3.mlp.up_proj.spoilt");
  write("hf/model.safetensors", bytes);
  for (const std::string& line : std::initializer_list<std::string>{
           command("tuned", "--load hf --finetune --nproc 2 --pipeline-model-parallel-size 2"),
           "bevatron eval --load hf --data-path data_text_document",
           "bevatron generate --load hf --prompt the",
           "bevatron convert --load hf --save native --to native"}) {
    const Outcome outcome = run(line);
    EXPECT_EQ(outcome.status, 1) << line;
    EXPECT_TRUE(mentions(outcome.err, {tensor})) << line;
  }
}

}  // namespace
}  // namespace bevatron::test
