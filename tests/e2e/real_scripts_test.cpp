// The real launch scripts in the shared folder, changed only by --set and --unset.

#include <fmt/core.h>

#include <numeric>

#include "comm/reserved_port.h"
#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

constexpr std::string_view kTokenizer = "--vocab-file gpt2-vocab.json --merge-file gpt2-merges.txt";
constexpr std::string_view kSmall =
    "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --lr 0.01 --threads 1 "
    "--metrics-file run.jsonl --exit-interval 12";

class RealScripts : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_SHARED();
    work_.write("gpt2-vocab.json", contents_of(shared_path("reference/core/byte-vocab.json")));
    work_.write("gpt2-merges.txt", contents_of(shared_path("reference/core/byte-merges.txt")));
    text_ = contents_of(shared_path("data/tinyshakespeare.txt")).substr(0, 100'000);
    work_.write("play.txt", text_);
    succeed(fmt::format("bevatron preprocess --input play.txt --output-prefix play --append-eod {}",
                        kTokenizer));
  }

  /// Copies the script whose name starts with `number` to job.sh.
  void take_script(std::string_view number,
                   std::initializer_list<std::pair<std::string, std::string>> placeholders = {}) {
    for (const auto& file : std::filesystem::directory_iterator(shared_path("seeds"))) {
      if (!file.path().filename().string().starts_with(number)) continue;
      std::string script = contents_of(file);
      for (const auto& [placeholder, value] : placeholders) {
        script.replace(script.find(placeholder), placeholder.size(), value);
      }
      work_.write("job.sh", script);
    }
  }

  Outcome succeed(const std::string& command) const {
    Outcome outcome = work_.run(command);
    EXPECT_EQ(outcome.status, 0) << command << "\n" << outcome.out << outcome.err;
    return outcome;
  }

  /// The first command stops after 12 steps, and the second must go on from there to 24.
  void expect_trains_and_continues(const std::string& first, const std::string& second) const {
    succeed(first);
    succeed(second);
    const Metrics metrics = work_.metrics("run");
    std::vector<double> iterations(24);
    std::iota(iterations.begin(), iterations.end(), 1);
    ASSERT_EQ(metrics.column("iteration"), iterations);
    const std::vector<double> loss = metrics.column("loss");
    const auto mean = [&](int from) { return std::reduce(&loss[from], &loss[from] + 4) / 4; };
    for (const int later : {8, 12, 20}) EXPECT_LT(mean(later), mean(0) - 0.2) << later;
  }

  void expect_plan(const std::string& command, int64_t parameters, int ranks,
                   std::string_view warning = "") const {
    EXPECT_TRUE(
        mentions(succeed(command).out, {fmt::format("\"parameters\":{},", parameters),
                                        fmt::format("\"world_size\":{},", ranks), warning}));
  }

  /// An untrained decoder in the folder "base".
  void make_base(std::string_view flags) const {
    succeed(fmt::format(
        "bevatron train {} --mock-data --num-layers 2 --hidden-size 32 --num-attention-heads 4 "
        "--ffn-hidden-size 64 --seq-length 256 --swiglu --disable-bias-linear --lr 0 "
        "--position-embedding-type rope --untie-embeddings-and-output-weights --micro-batch-size 1 "
        "--train-iters 1 --eval-iters 0 --save base --save-interval 1 {}",
        kTokenizer, flags));
  }

  /// Pairs of a line of the play and the one after it.
  std::string records(std::string_view question, std::string_view answer) const {
    std::vector<std::string> lines{""};
    for (const char letter : text_.substr(0, 12'000)) {
      if (letter != '\n' && lines.back().size() < 24) lines.back() += letter;
      if (letter == '\n' && !lines.back().empty()) lines.emplace_back();
    }
    std::string json = "[";
    for (size_t at = 0; at + 2 < lines.size(); at += 2) {
      json += fmt::format(R"({}{{"{}": "{}", "{}": "{}"}})", at == 0 ? "" : ",", question,
                          lines[at], answer, lines[at + 1]);
    }
    return json + "]";
  }

  const Workspace work_;
  std::string text_;
};

TEST_F(RealScripts, GptUnderMpirun) {
  take_script("004");
  expect_plan(
      "bevatron run --plan --json --unset '--vocab-file --merge-file' "
      "--set '--vocab-size 50257 --device cpu' job.sh localhost",
      6'665'613'312, 4, "OMP_NUM_THREADS");
  if (work_.run("mpirun --version | grep 'Open MPI'").status != 0) GTEST_SKIP() << "needs Open MPI";
  const ReservedPort port;
  const std::string command = fmt::format(
      "mpirun --allow-run-as-root --oversubscribe -np 4 bevatron run --set '{} --seq-length 32 "
      "--global-batch-size 4 --train-iters 30 --lr-warmup-iters 2 --initial-loss-scale 1024 "
      "--data-path play_text_document --eval-iters 1 --dist_url tcp://127.0.0.1:{}' job.sh "
      "localhost",
      kSmall, port.number());
  expect_trains_and_continues(command, command);
}

TEST_F(RealScripts, GptWithDeepSpeedsCurriculum) {
  take_script("003");
  work_.write("ds_config_cl.json", contents_of(shared_path("data/ds_config_cl.json")));
  expect_plan("bevatron run --plan --json --set '--vocab-size 50257' job.sh", 124'439'808, 1,
              "--lr-decay-tokens has no value");
  const std::string command = fmt::format(
      "bevatron run --set '{} {} --seq-length 32 --global-batch-size 16 --train-samples 640 "
      "--lr-warmup-samples 32 --data-path play_text_document --eval-iters 1' job.sh",
      kSmall, kTokenizer);
  expect_trains_and_continues(command, command);
}

TEST_F(RealScripts, LlamaFineTuning) {
  take_script("001");
  const auto arguments = [](std::string_view layout) {
    return fmt::format(
        "job.sh dsw . 7B 2 1e-5 1e-6 256 256 0 bf16 {} sel true true true false "
        "records.json records.json llama 1 out",
        layout);
  };
  expect_plan("bevatron run --plan --json --set '--vocab-size 32000' " + arguments("1 1"),
              6'738'415'616, 8);

  work_.write("records.json", records("instruction", "output"));
  make_base("--normalization RMSNorm");
  succeed("bevatron convert --load base --save llama --to hf");
  const std::string command =
      fmt::format("bevatron run --world-size 2 --set '{} --ffn-hidden-size 64' ", kSmall);
  expect_trains_and_continues(command + arguments("2 1"), command + arguments("2 1"));
}

TEST_F(RealScripts, RetroFineTuning) {
  const std::string here = work_.path();
  take_script("002", {{"<path/to/instruction/tuning/data/directory>", here},
                      {"<path/to/megatron/repo>", here + "/megatron"},
                      {"<path/to/gpt/tokenizer/model>", "tokenizer.model"},
                      {"<path/to/retro/workdir>", here + "/retro"}});
  for (const char* folder : {"tools/retro/sft", "retro", "open_inst"})
    create_folder(work_ / folder);
  work_.write("tools/retro/sft/open_inst.sh", "DATA_BLEND=\"1.0 open_inst\"\n");
  const std::string planned =
      succeed(
          "bevatron run --plan --json --set '--vocab-size 256000' job.sh open_inst 843m 128 "
          "5e-6 base")
          .out;
  EXPECT_TRUE(mentions(planned, {"\"world_size\":8,"}));

  work_.write("retro/args.json", R"({"retro_gpt_chunk_length": 8})");
  work_.write("open_inst/open_inst_QA_train.json", records("question", "answer"));
  work_.write("open_inst/open_inst_QA_dev.json", records("question", "answer"));
  make_base("--num-layers 6 --apply-layernorm-1p --rotary-percent 0.5");
  // The script resumes by itself once its folder of checkpoints exists.
  const std::string command = fmt::format(
      "bevatron run --world-size 2 --set '{} --num-layers 6 --ffn-hidden-size 64 --seq-length 256 "
      "--max-position-embeddings 256 --eval-iters 1' --unset '--tokenizer-type --tokenizer-model' "
      "job.sh open_inst 843m 16 5e-6 \"$PWD/base\"",
      kSmall);
  expect_trains_and_continues(command, command);
}

TEST_F(RealScripts, ImageModelUnderSrun) {
  take_script("000", {{"<some dir>", work_.path()},
                      {"<tokenizer model path>", "qwen"},
                      {"<path to docker image>", "image.sqsh"},
                      {"<some mount>", "/data:/data"}});
  create_folder(work_ / "examples/multimodal/nvlm");
  expect_plan("BATCH=1 bevatron run --plan --json --set '--vocab-size 151646' job.sh",
              78'856'568'192, 32);
  expect_plan("bevatron run --plan --json --set '--vocab-size 151646' job.sh", 78'856'568'192, 32,
              "torchrun starts 8 ranks");

  std::string dialogues;
  for (const std::string name : {"wide", "tall", "palette", "alpha"}) {
    dialogues += fmt::format(
        R"({{"image": "{0}.png", "conversations": [{{"from": "human", "value": "<image> What?"}},)"
        R"( {{"from": "gpt", "value": "The picture called {0}."}}]}})"
        "\n",
        name);
  }
  work_.write("dialogues.jsonl", dialogues);
  succeed(fmt::format(
      "bevatron preprocess --input dialogues.jsonl --image-folder '{}' --output-prefix pictures",
      shared_path("reference/nvlm").string()));
  work_.write("examples/multimodal/nvlm/nvlm_prompts.json",
              contents_of(shared_path("data/nvlm_prompts.json")));
  work_.write("examples/multimodal/nvlm/sft_blend.yaml",
              "__module__: megatron.energon\n__class__: Metadataset\nsplits:\n"
              "  train: {datasets: [{path: ../../../pictures}]}\n"
              "  val: {datasets: [{path: ../../../pictures, split_part: train}]}\n");
  make_base("--normalization RMSNorm");
  succeed("bevatron convert --load base --save qwen --to hf");

  const std::string command = fmt::format(
      "BATCH=1 bevatron run --set '{} --world-size 4 --tensor-model-parallel-size 2 "
      "--pipeline-model-parallel-size 2 --num-query-groups 2 --ffn-hidden-size 64 "
      "--vision-num-layers 1 --vision-hidden-size 16 --vision-ffn-hidden-size 32 "
      "--vision-num-attention-heads 2 --img-h 28 --img-w 28 --global-batch-size 4 "
      "--lr-warmup-samples 4' ",
      kSmall);
  // A step of the stage before, and then the script on top of that, as its own comment asks.
  succeed(command + "--unset '--pretrained-checkpoint --load' --set '--metrics-file first.jsonl " +
          "--exit-interval 1 --save output/mcore-qwen20-72b-internvit-pp4/checkpoints " +
          "--dataloader-save first' job.sh");
  expect_trains_and_continues(command + "job.sh", command + "job.sh");
}

}  // namespace
}  // namespace bevatron::test
