#include <numeric>

#include "base/random.h"
#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

constexpr std::string_view kRetro =
    "--retro-project-dir project --retro-add-retriever --num-layers 6 --retro-encoder-layers 1 "
    "--retro-gpt-chunk-length 8 --seed 11";

class Retrieval : public ::testing::Test, protected Workspace {
 protected:
  /// Fails the test unless `bevatron ARGUMENTS` ends with `status`.
  Outcome bevatron(const std::string& arguments, int status = 0) const {
    Outcome outcome = run("bevatron " + arguments);
    EXPECT_EQ(outcome.status, status) << arguments << "\n" << outcome.out << outcome.err;
    return outcome;
  }

  /// Gives both steps all the flags of the training run.
  void prepare() const {
    const std::string training = command("unused", kRetro).substr(sizeof "bevatron train");
    bevatron("retro build " + training);
    bevatron("retro query " + training);
  }
};

TEST_F(Retrieval, TrainsAlikeOnAnyLayoutAndResumes) {
  prepare();
  const Metrics alone = train("alone", kRetro);
  expect_same_training(
      train("ranks", fmt::format("{} --nproc 4 --tensor-model-parallel-size 2", kRetro)), alone,
      2e-5);
  const std::string saving = fmt::format("{} --save model --load model --save-interval 99", kRetro);
  train("resumed", saving + " --exit-interval 4");
  expect_same_training(train("resumed", saving), alone, 0);
  EXPECT_NE(train("shuffled", fmt::format("{} --retro-shuffle-neighbors", kRetro)).column("loss"),
            alone.column("loss"));

  // With small weights, the neighbours would move the mean loss by less than its last digit.
  train("wide", fmt::format("{} --init-method-std 0.5 --save wide --save-interval 99", kRetro));
  const std::string eval = "eval --load wide --retro-project-dir project --threads 1";
  EXPECT_NE(bevatron(eval).out, bevatron(eval + " --retro-shuffle-neighbors").out);
  EXPECT_TRUE(mentions(failure(fmt::format("{} --seed 5", kRetro)),
                       {"another order", "--seed 11", "--seed 5", "retro query"}));
}

TEST_F(Retrieval, AProjectRemembersItsFlagsAndCanBeMoved) {
  run("mkdir -p 'my projé/data' && mv data_text_document.* 'my projé/data'");
  const Outcome made = bevatron(
      "retro --retro-tasks build --retro-workdir 'my projé' --retro-gpt-data-path 1 "
      "data_text_document --retro-gpt-split 9,1,0 --retro-gpt-tokenizer-type ByteTokenizer "
      "--retro-gpt-seq-length 16 --retro-gpt-chunk-length 8 --retro-gpt-global-batch-size 2 "
      "--retro-gpt-train-samples 6 --retro-gpt-eval-iters 1 --retro-gpt-seed 9 --threads 1 "
      "--retro-index-str IVF4,Flat --retro-query-nprobe 1 "
      // In Megatron's script these describe BERT.
      "--seq-length 512 --tokenizer-type BertWordPieceLowerCase --vocab-file bert.txt --load bert");
  EXPECT_TRUE(mentions(made.out, {"recall against exact search, over 12 chunks", " at 20"}));
  run("mv 'my projé' moved");
  const std::string batches = "batches --micro-batch-size 2 --retro-project-dir moved";
  EXPECT_TRUE(mentions(bevatron(batches + " --retro-add-retriever").out,
                       {"2 samples of 16 tokens", "chunk 1, neighbour 1:"}));
  EXPECT_EQ(
      bevatron(batches + " --json").out,
      bevatron("batches --json --micro-batch-size 2 --data-path 1 moved/data/data_text_document "
               "--split 9,1,0 --tokenizer-type ByteTokenizer --seq-length 16 --seed 9 "
               "--train-samples 6")
          .out);
}

TEST_F(Retrieval, ConfigJsonOverridesTheFlagsAndArgsJsonFillsThemIn) {
  constexpr std::string_view kSettings =
      R"({"retro_gpt_chunk_length": 8, "retro_gpt_seq_length": 16,
      "retro_gpt_data_path": [1.0, "data_text_document"], "retro_gpt_split": "9,1,0",
      "retro_gpt_seed": 9, "retro_gpt_global_batch_size": 2, "retro_gpt_train_samples": 6,
      "retro_gpt_eval_interval": 10, "retro_gpt_eval_iters": 1, "retro_gpt_vocab_file": null,
      "retro_gpt_tokenizer_type": "ByteTokenizer", "retro_block_size": 100000})";
  run("mkdir -p new/data old && cp data_text_document.* new/data");
  write("new/config.json", fmt::format("\xEF\xBB\xBF{}\r\n", kSettings));
  write("old/args.json", kSettings);
  const std::string batches = "batches --json --micro-batch-size 1 ";
  const std::string plain = batches +
                            "--data-path 1 data_text_document --split 9,1,0 --global-batch-size 2 "
                            "--tokenizer-type ByteTokenizer --seq-length 16 ";
  const std::string expected = bevatron(plain + "--seed 9 --train-samples 6").out;
  const std::string other = "--seed 3 --train-iters 2 ";

  const Outcome overridden = bevatron(batches + other + "--retro-project-dir new");
  EXPECT_EQ(overridden.out, expected);
  EXPECT_TRUE(
      mentions(overridden.err, {"--seed is 3", "new/config.json", "--seed 9", "file wins"}));
  EXPECT_EQ(bevatron(batches + "--retro-workdir old").out, expected);
  EXPECT_EQ(bevatron(batches + other + "--retro-workdir old").out, bevatron(plain + other).out);

  bevatron("retro build --threads 1 --retro-project-dir new");
  bevatron("retro query --threads 1 --retro-project-dir new");
  EXPECT_TRUE(mentions(bevatron(batches + "--retro-project-dir new --retro-add-retriever").out,
                       {"\"neighbor_tokens\":[[[["}));

  run("rm new/config.json");
  EXPECT_TRUE(mentions(bevatron("retro query --retro-workdir new --retro-chunk-length 4", 2).err,
                       {"is 4", "database's is 8"}));

  write("old/args.json", R"({"retro_gpt_chunk_length": 0})");
  EXPECT_TRUE(mentions(bevatron(batches + "--retro-workdir old", 1).err,
                       {"old/args.json", "retro_gpt_chunk_length is 0"}));
}

TEST_F(Retrieval, WithoutAGlobalBatchTheRanksDecideHowManySamplesAreSearchedFor) {
  const std::string flags =
      "--retro-project-dir project --data-path data_text_document --tokenizer-type ByteTokenizer "
      "--retro-gpt-chunk-length 8 --seq-length 16 --micro-batch-size 2 --train-iters 3 "
      "--eval-iters 0 --nproc 6 --tensor-model-parallel-size 2";
  EXPECT_TRUE(mentions(bevatron("retro --retro-tasks build --threads 1 " + flags).out,
                       {"train data: 18 samples"}));
  bevatron("batches --json --retro-add-retriever " + flags);
}

TEST_F(Retrieval, SaysWhatIsMissing) {
  EXPECT_TRUE(mentions(bevatron("retro", 2).err, {"retro build", "--retro-project-dir"}));
  EXPECT_TRUE(mentions(bevatron("retro bulid --retro-workdir p", 2).err, {"'bulid' is no step"}));
  EXPECT_TRUE(mentions(bevatron("retro build --retro-bert-vocab-file v --retro-workdir p", 2).err,
                       {"asks for BERT", "--retro-embedder"}));
  EXPECT_TRUE(
      mentions(failure("--retro-add-retriever --num-layers 6", 2), {"--retro-project-dir"}));
  EXPECT_TRUE(mentions(failure(kRetro), {"project is no folder", "retro build"}));
}

TEST_F(Retrieval, OtherCommandsLoadNeitherBlasNorOpenMp) {
  const auto loads = [&](const std::string& line, std::string_view library) {
    const Outcome outcome = run("LD_DEBUG=files " + line);
    EXPECT_EQ(outcome.status, 0) << line;
    return outcome.err.find(library) != std::string::npos;
  };
  prepare();
  for (const std::string_view library : {"libbevatron_faiss", "libgomp", "libblas"}) {
    EXPECT_TRUE(loads("bevatron retro query --retro-project-dir project", library));
    EXPECT_FALSE(loads(command("stored", fmt::format("{} --exit-interval 1", kRetro)), library));
  }
  EXPECT_FALSE(loads("bevatron retro query --retro-project-dir project", "libcurl"));
}

/// Without a leak, no model can predict uniform random tokens better than ln 32 = 3.47.
TEST_F(Retrieval, OnlyTextThatRecursInOtherDocumentsLowersTheLoss) {
  const auto last_losses = [&](const std::string& name, int steps, int copies,
                               std::string_view flags) {
    std::string text;
    for (uint32_t document = 0; document < 16U * steps + 2; ++document) {
      const RandomKey key = RandomKey{}.with(name).with(document / copies);
      // They differ in their last token, since a whole copy is never retrieved.
      for (uint32_t place = 0; place < 32; ++place) {
        text += fmt::format("{} ",
                            (random_bits(key, place) + (place == 31 ? document % copies : 0)) % 32);
      }
      text += "\n\n";
    }
    write(name + ".txt", text);
    const std::string tokenizer = "--tokenizer-type NullTokenizer --vocab-size 32";
    bevatron(fmt::format("preprocess --input {0}.txt --output-prefix {0} {1}", name, tokenizer));
    bevatron(fmt::format(
        "retro --retro-tasks build --retro-project-dir {0} --data-path {0}_text_document {1} "
        "--split 1 --seq-length 32 --retro-gpt-chunk-length 8 --global-batch-size 16 --train-iters "
        "{2} --eval-iters 0 --retro-lexical-size 32 --retro-index-str IVF64,Flat --retro-nprobe 1 "
        "--retro-num-neighbors-query 10 --retro-num-neighbors-save 1 --threads 1",
        name, tokenizer, steps));
    bevatron(fmt::format(
        "train --retro-project-dir {0} --metrics-file {0}.jsonl --retro-add-retriever "
        "--retro-num-neighbors 1 --retro-encoder-layers 1 --num-layers 6 --hidden-size 32 "
        "--ffn-hidden-size 32 --num-attention-heads 2 --max-position-embeddings 32 "
        "--micro-batch-size 16 --init-method-std 0.1 --lr 3e-3 --lr-decay-style constant "
        "--adam-beta2 0.95 --hidden-dropout 0 --attention-dropout 0 --threads 1 "
        "--retro-encoder-hidden-dropout 0 --retro-encoder-attention-dropout 0 {1}",
        name, flags));
    const std::vector<double> losses = metrics(name).column("loss");
    return std::accumulate(losses.end() - 20, losses.end(), 0.0) / 20;
  };
  EXPECT_LT(last_losses("twice", 800, 2, "--save copier --save-interval 800"), 3.0);
  // A model that has learnt to copy would use a leak at once.
  EXPECT_NEAR(last_losses("once", 150, 1, "--load copier --finetune"), 3.48, 0.03);
}

}  // namespace
}  // namespace bevatron::test
