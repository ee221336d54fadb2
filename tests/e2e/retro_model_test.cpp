#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

/// Retro's fine-tuning script at a small size, with a decoder to start from.
class RetroFinetune : public ::testing::Test {
 protected:
  static constexpr std::string_view kDecoder =
      "--apply-layernorm-1p --untie-embeddings-and-output-weights --disable-bias-linear "
      "--no-position-embedding --use-rotary-position-embeddings --rotary-percent 0.5 --swiglu "
      "--attention-dropout 0.0 --hidden-dropout 0.0 --num-layers 6 --hidden-size 16 "
      "--ffn-hidden-size 24 --num-attention-heads 2 --seq-length 160 --max-position-embeddings 160 "
      "--tokenizer-type ByteTokenizer --lr-decay-style cosine --threads 1 --lr 0.01 "
      "--eod-mask-loss --answer-loss-only --ft_neighbours 1 --task none --data-folder qa "
      "--data-path 1.0 open_inst 0.5 nq --recompute-activations --micro-batch-size 1 "
      "--global-batch-size 4 --train-iters 4 --dataloader-type cyclic --eval-interval 2 "
      "--eval-iters 1 --use-distributed-optimizer --save-interval 100";
  static constexpr std::string_view kRetro =
      "--retro-add-retriever --retro-workdir workdir --retro-num-neighbors 2 "
      "--retro-cyclic-train-iters 4 --retro-attention-gate 1";

  RetroFinetune() {
    create_folder(work / "workdir");
    work.write("workdir/args.json", R"({"retro_gpt_chunk_length": 4})");
    for (const std::string name : {"open_inst", "nq"}) {
      std::string records;
      for (int n = 0; n < 6; ++n) {
        records += fmt::format(R"({}{{"question": "{} + 1?", "answers": ["{}"]}})",
                               n == 0 ? "[" : ",", n, n + 1);
      }
      create_folder(work / "qa" / name);
      work.write(fmt::format("qa/{0}/{0}_QA_train.json", name), records + "]");
      work.write(fmt::format("qa/{0}/{0}_QA_dev.json", name), records + "]");
    }
  }

  Outcome expect(int status, const std::string& command) const {
    Outcome outcome = work.run("bevatron " + command);
    EXPECT_EQ(outcome.status, status) << command << "\n" << outcome.out << outcome.err;
    return outcome;
  }

  Metrics train_decoder(std::string_view name, std::string_view more) const {
    expect(0, fmt::format("train {} --metrics-file {}.jsonl {}", kDecoder, name, more));
    return work.metrics(name);
  }
  Metrics train(std::string_view name, std::string_view more) const {
    return train_decoder(name, fmt::format("{} {}", kRetro, more));
  }

  std::string loss(std::string_view more) const {
    return expect(0, fmt::format("eval --data-folder qa --data-path nq open_inst --seq-length 160 "
                                 "--answer-loss-only --threads 1 {}",
                                 more))
        .out;
  }

  const Workspace work;
};

TEST_F(RetroFinetune, AtGateZeroADecodersCheckpointTrainsAndExportsAsItself) {
  train_decoder("start", "--save gpt");
  const std::string from = "--load gpt --finetune --no-load-rng --no-load-optim ";
  expect_same_training(train("retro", from + "--retro-attention-gate 0 --save retro"),
                       train_decoder("plain", from), 1e-6);
  EXPECT_TRUE(mentions(expect(0, "inspect retro").out, {"chunks of 4", "gate 0", "retro\n"}));

  const std::string llama = "--normalization RMSNorm --rotary-percent 1";
  train("llama", llama + " --retro-attention-gate 0 --save llama");
  expect(0, "convert --load llama --save hf --to hf");
  EXPECT_NEAR(std::stod(loss("--load hf").substr(6)), std::stod(loss("--load llama").substr(6)),
              1e-5);
  EXPECT_TRUE(mentions(loss("--load hf"), {"tokens: 36"}));
}

TEST_F(RetroFinetune, WithTheGateOpenItResumesAndMatchesAcrossProcesses) {
  const Metrics whole = train("whole", "--no-data-sharding");
  train("parts", "--no-data-sharding --save out --load out --exit-interval 2");
  expect_same_training(train("parts", "--no-data-sharding --save out --load out"), whole, 0);
  expect_same_training(train("four", "--no-data-sharding --nproc 4 --tensor-model-parallel-size 2"),
                       whole, 1e-4);
}

TEST_F(RetroFinetune, MegatronsFormatKeepsTheModel) {
  train("run", "--retro-attention-gate 0.5 --retro-encoder-layers 3 --save native");
  expect(0, "convert --load native --save theirs --to megatron --tensor-model-parallel-size 2");
  EXPECT_EQ(loss("--load theirs"), loss("--load native"));
  EXPECT_NE(loss("--load theirs --retro-attention-gate 0"), loss("--load native"));
  EXPECT_TRUE(mentions(expect(2, "convert --load native --save hf --to hf").err, {"neighbours"}));
  const auto misfit = expect(2, fmt::format("train {} --load native --finetune "
                                            "--retro-encoder-layers 2",
                                            kDecoder));
  EXPECT_TRUE(mentions(misfit.err, {"--retro-encoder-layers asks for 2", "has 3"}));
}

TEST_F(RetroFinetune, TheCyclicCountEndsTheRunButLeavesTheLearningRate) {
  const std::vector<double> planned = train("planned", "--eval-iters 0").column("lr");
  const Metrics cut = train("cut", "--eval-iters 0 --retro-cyclic-train-iters 3");
  EXPECT_EQ(cut.column("lr"), std::vector(planned.begin(), planned.begin() + 3));
  const std::string shown =
      expect(0, fmt::format("batches {} {} --retro-cyclic-train-iters 7 --json", kDecoder, kRetro))
          .out;
  EXPECT_EQ(std::ranges::count(shown, '\n'), 7);
}

TEST_F(RetroFinetune, MistakesAreNamed) {
  const auto error = [&](int status, std::string_view more) {
    return expect(status, fmt::format("train {} {} {}", kDecoder, kRetro, more)).err;
  };
  EXPECT_TRUE(mentions(error(2, "--nproc 2 --pipeline-model-parallel-size 2"),
                       {"--pipeline-model-parallel-size 2", "Retro"}));
  EXPECT_TRUE(mentions(error(2, "--nproc 2 --tensor-model-parallel-size 2 --sequence-parallel"),
                       {"--sequence-parallel", "Retro"}));
  EXPECT_TRUE(mentions(error(2, "--num-layers 5"), {"--num-layers 5", "6 layers or more"}));
  EXPECT_TRUE(mentions(error(1, "--data-path squad"), {"qa/squad/squad_QA_train*.json"}));
  EXPECT_TRUE(
      mentions(error(1, "--seq-length 64"), {"no record", "fits --seq-length 64", "keeps all"}));
  EXPECT_TRUE(mentions(expect(2, fmt::format("train {} --retro-add-retriever", kDecoder)).err,
                       {"all token 0", "--retro-attention-gate 0", "--retro-attention-gate 1"}));
  std::filesystem::remove(work / "qa/nq/nq_QA_dev.json");
  train_decoder("partly", "--save partly");
  EXPECT_TRUE(
      mentions(expect(1, "eval --load partly --data-folder qa --data-path nq open_inst").err,
               {"nq_QA_dev.json does not exist"}));
  EXPECT_TRUE(mentions(work.failure("--answer-loss-only", 2), {"--data-folder"}));
}

TEST_F(RetroFinetune, GenerationShowsThePassagesThatItUsed) {
  expect(0,
         "retro build --retro-project-dir project --data-path data_text_document "
         "--tokenizer-type ByteTokenizer --retro-gpt-chunk-length 4 --threads 1");
  train("run", "--save model");
  const std::string generate = "generate --load model --temperature 0 --tokens 3 --threads 1 ";
  const std::string live = generate + "--retro-project-dir project ";
  EXPECT_TRUE(mentions(expect(2, generate + "--prompt fox").err, {"--retro-project-dir"}));
  EXPECT_TRUE(mentions(expect(2, live + "--prompt fox --retro-gpt-chunk-length 5").err,
                       {"chunks of 5", "has 4"}));
  EXPECT_TRUE(mentions(expect(0, live + "--sft-template none --prompt lazy").out,
                       {"retrieved for the chunk \"lazy\"", "document", ": \"lazy"}));
  EXPECT_TRUE(
      mentions(expect(0, live + "--retro-attention-gate 0 --task nq --prompt lazy --json").out,
               {R"("passages": [{"query": "lazy", "used_in": "prompt", "text": "lazy)"}));
}

TEST_F(RetroFinetune, OtherQuestionsAreRefusedOnResuming) {
  train("run", "--save out --exit-interval 2");
  work.write("qa/nq/nq_QA_train.json", R"([{"question": "Why?", "answers": ["So."]}])");
  EXPECT_TRUE(mentions(expect(2, fmt::format("train {} {} --save out", kDecoder, kRetro)).err,
                       {"the training data", "--new-data"}));
  EXPECT_EQ(train("run", "--save out --new-data").steps.at(3).at("iteration"), 4);
}

}  // namespace
}  // namespace bevatron::test
