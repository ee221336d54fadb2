#include <nlohmann/json.hpp>

#include "base/json.h"
#include "e2e/workspace.h"
#include "support/images.h"

namespace bevatron::test {
namespace {

/// Large enough for the log's tenths of a MiB to resolve a per cent.
constexpr std::string_view kRun =
    "--num-layers 4 --hidden-size 128 --num-attention-heads 8 --seq-length 128 "
    "--max-position-embeddings 128 --micro-batch-size 4 --global-batch-size 8 --train-iters 1 "
    "--lr 1e-3 --eval-iters 0 --threads 1 ";
constexpr std::string_view kMock = "--mock-data --tokenizer-type ByteTokenizer ";

constexpr std::string_view kLlama7B =
    "--num-layers 32 --hidden-size 4096 --num-attention-heads 32 --ffn-hidden-size 11008 --swiglu "
    "--normalization RMSNorm --position-embedding-type rope --untie-embeddings-and-output-weights "
    "--disable-bias-linear --seq-length 4096 --max-position-embeddings 4096 --micro-batch-size 1 "
    "--global-batch-size 64 --bf16 ";

constexpr std::string_view kLargeMixture =
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--untie-embeddings-and-output-weights --seq-length 4096 --max-position-embeddings 4096 "
    "--micro-batch-size 1 --bf16 --use-distributed-optimizer ";
constexpr std::string_view kMixtral8x22B =
    "--num-layers 56 --hidden-size 6144 --ffn-hidden-size 16384 --num-attention-heads 48 "
    "--group-query-attention --num-query-groups 8 --vocab-size 32000 --num-experts 8 ";
constexpr std::string_view kQwen235B =
    "--num-layers 94 --hidden-size 4096 --num-attention-heads 64 --kv-channels 128 "
    "--group-query-attention --num-query-groups 4 --qk-layernorm --vocab-size 151936 "
    "--num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 1536 ";

constexpr std::string_view kLlama3 =
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--untie-embeddings-and-output-weights --group-query-attention --num-query-groups 8 "
    "--vocab-size 128256 --seq-length 8192 --max-position-embeddings 131072 --micro-batch-size 1 "
    "--attention-dropout 0 --hidden-dropout 0 --bf16 ";
constexpr std::string_view k8B =
    "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 ";
constexpr std::string_view k70B =
    "--num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64 ";
constexpr std::string_view k405B =
    "--num-layers 126 --hidden-size 16384 --ffn-hidden-size 53248 --num-attention-heads 128 ";

double gibibytes(const Json& bytes) { return bytes.get<double>() / 0x1p30; }
bool has_flag(const Json& layout, std::string_view flag) {
  return layout["flags"].get<std::string>().find(flag) != std::string::npos;
}

class Plan : public ::testing::Test, protected TempFolder {
 protected:
  Outcome bevatron(const std::string& words) const { return run("bevatron " + words, path()); }

  Json plan(std::string_view base, std::string_view flags) const {
    const Outcome outcome =
        bevatron(fmt::format("plan --json --device h100 --layouts 0 {} {}", base, flags));
    EXPECT_EQ(outcome.status, 0) << flags << "\n" << outcome.err;
    return parse_json(outcome.out, "the plan");
  }

  void expect_forecast_of_the_peak(const std::string& flags,
                                   const std::string& assumed = "") const {
    const Outcome outcome = bevatron(fmt::format("train {} {}", kRun, flags));
    const Json json = plan(kRun, flags + " " + assumed);
    const auto expect_near = [&](std::string_view label, double bytes) {
      ASSERT_TRUE(mentions(outcome.out, {label})) << flags << "\n" << outcome.err;
      const double measured = std::stod(outcome.out.substr(outcome.out.find(label) + label.size()));
      fmt::print("{:6.1f} MiB, forecast {:+.1f}%; ", measured,
                 100 * (bytes / 0x1p20 / measured - 1));
      EXPECT_NEAR(bytes / 0x1p20, measured, 0.03 * measured) << label << flags;
    };
    expect_near("peak tensor memory of any rank: ", json["peak_bytes_per_rank"]);
    const Json& first = json["stages"][0];
    expect_near("optimizer of the first: ",
                first["peak_bytes"].get<double>() - first["activation_bytes"].get<double>());
    fmt::print("{}\n", flags);
  }

  /// The flags of a listed layout must give just that layout.
  void expect_flags_give(const Json& layout, std::string_view base, const std::string& run) const {
    const Json again = plan(
        base, fmt::format("{} {} --world-size {} --layouts 0", run,
                          layout["flags"].get<std::string>(), layout["world_size"].get<int>()));
    EXPECT_EQ(again["fits"], true) << layout;
    for (const char* field :
         {"tp", "cp", "pp", "dp", "virtual_stages", "zero_stage", "shard_sets", "micro_batch_size",
          "peak_bytes_per_rank", "offloaded_bytes_per_rank"})
      EXPECT_EQ(again[field], layout[field]) << field << layout;
  }
};

TEST_F(Plan, ForecastsThePeakOfPretraining) {
  write("zero2.json", R"({"zero_optimization": {"stage": 2}})");
  write("curriculum.json", R"({"curriculum_learning": {"enabled": true, "min_difficulty": 16,
      "max_difficulty": 128, "schedule_type": "fixed_linear", "curriculum_type": "seqlen",
      "schedule_config": {"total_curriculum_step": 10, "difficulty_step": 8}}})");
  const std::string llama = fmt::format("{} ", kLlama);
  const std::string two_ranks = "--nproc 2 --global-batch-size 24 ";
  for (const std::string& flags : std::initializer_list<std::string>{
           "--train-iters 3 --eval-iters 1",
           "--fp16 --recompute-activations --micro-batch-size 8",
           llama + "--bf16 --fp8-format hybrid",
           llama + std::string(kOptions),
           llama + std::string(kOtherOptions),
           llama + "--experimental-attention-variant gated_delta_net --linear-attention-freq 4 "
                   "--linear-num-key-heads 2 --linear-num-value-heads 4 --linear-key-head-dim 32 "
                   "--linear-value-head-dim 32",
           ("--multi-latent-attention --q-lora-rank 48 --qk-head-dim 32 --qk-pos-emb-head-dim 16 "
            "--v-head-dim 32 --qk-layernorm --position-embedding-type rope --mtp-num-layers 2"),
           llama + "--recompute-granularity full --recompute-num-layers 2",
           llama + "--bf16 --fp8-format e4m3 --fp8-recipe blockwise --recompute-activations "
                   "--recompute-modules mlp",
           two_ranks + "--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout "
                       "'Et|t*5|t*5|tL' --num-layers 12 "
                       "--microbatch-group-size-per-virtual-pipeline-stage 3",
           "--tokenizer-type NullTokenizer --vocab-size 20000 --global-batch-size 4",
           "--deepspeed --deepspeed_config curriculum.json --train-iters 2 --eval-iters 1",
           "--skip-train --eval-iters 1",
           "--nproc 2 --tensor-model-parallel-size 2",
           llama + "--nproc 4 --tensor-model-parallel-size 4 --sequence-parallel",
           "--nproc 2 --bf16 --use-distributed-optimizer",
           two_ranks + "--deepspeed --deepspeed_config zero2.json --ddp-bucket-size 100000",
           "--nproc 4 --pipeline-model-parallel-size 4 --global-batch-size 36",
           two_ranks + "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1",
           llama + "--nproc 8 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 "
                   "--use-distributed-optimizer --global-batch-size 24"}) {
    expect_forecast_of_the_peak(std::string(kMock) + flags);
  }
}

TEST_F(Plan, ForecastsThePeakOfShardedAndContextParallelRuns) {
  const std::string run =
      fmt::format("{} {} --hidden-size 256 --nproc 4 --micro-batch-size 1 ", kMock, kLlama);
  const std::string context =
      "--context-parallel-size 4 --global-batch-size 1 --seq-length 512 "
      "--max-position-embeddings 512 ";
  for (const std::string& flags : std::initializer_list<std::string>{
           "--use-megatron-fsdp", "--use-megatron-fsdp --bf16 --grad-reduce-in-bf16",
           ("--use-megatron-fsdp --bf16 --use-precision-aware-optimizer --exp-avg-dtype fp8 "
            "--exp-avg-sq-dtype fp16"),
           ("--use-megatron-fsdp --num-distributed-optimizer-instances 2 "
            "--outer-dp-sharding-strategy optim"),
           ("--tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap "
            "--use-megatron-fsdp"),
           context, context + "--cp-comm-type all_gather --bf16 --use-megatron-fsdp",
           context + "--cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 2"}) {
    expect_forecast_of_the_peak(run + flags);
  }
}

TEST_F(Plan, ForecastsThePeakOfMixtures) {
  const std::string mixture =
      fmt::format("{} {} --num-experts 8 --moe-ffn-hidden-size 128 ", kMock, kLlama);
  // Sinkhorn's router evens the loads, as far as anything can on the first step.
  const std::string even = "--moe-router-load-balancing-type sinkhorn ";
  for (const std::string& flags : std::initializer_list<std::string>{
           "--moe-shared-expert-intermediate-size 256 --moe-aux-loss-coeff 0.01",
           "--bf16 --recompute-granularity full --moe-layer-freq 2",
           "--nproc 2 --tensor-model-parallel-size 2",
           even + "--nproc 4 --expert-model-parallel-size 2 --use-distributed-optimizer "
                  "--micro-batch-size 2"}) {
    expect_forecast_of_the_peak(mixture + flags, "--expert-imbalance 1");
  }
}

TEST_F(Plan, ForecastsThePeakOfRecordsFromTheFullestMicrobatch) {
  std::string records;
  for (size_t record = 0; record < 48; ++record) {
    records +=
        fmt::format(R"({{"instruction": "{}", "output": "{}"}})",
                    std::string(1 + record * 7 % 90, 'q'), std::string(1 + record * 13 % 70, 'a')) +
        "\n";
  }
  write("records.jsonl", records);
  expect_forecast_of_the_peak(
      "--dataset LLama-SFT --train-data records.jsonl --tokenizer-type ByteTokenizer "
      "--train-iters 6 --seq-length 1024 --max-position-embeddings 1024");
}

TEST_F(Plan, ForecastsThePeakOfRetro) {
  const std::string record =
      fmt::format(R"([{{"question": "Why?", "answers": ["{}"]}}])", std::string(90, 'a'));
  write("qa/nq/nq_QA_train.json", record);
  write("workdir/args.json", R"({"retro_gpt_chunk_length": 32})");
  for (const int gate : {0, 1}) {
    expect_forecast_of_the_peak(fmt::format(
        "--retro-add-retriever --retro-workdir workdir --retro-attention-gate {} --num-layers 6 "
        "--data-folder qa --data-path nq --answer-loss-only --tokenizer-type ByteTokenizer "
        "--seq-length 512 --max-position-embeddings 512 --global-batch-size 4",
        gate));
  }
}

TEST_F(Plan, ForecastsThePeakOfImages) {
  write("wide.png", png_file(64, 32, 1));
  write("records.jsonl", R"({"image": "wide.png", "conversations": [)"
                         R"({"from": "human", "value": "?"}, {"from": "gpt", "value": "yes"}]})");
  ASSERT_EQ(
      bevatron("preprocess --input records.jsonl --image-folder . --output-prefix set --split 1")
          .status,
      0);
  for (const char* flags :
       {"", "--freeze-ViT --nproc 2 --pipeline-model-parallel-size 2", "--freeze-LM --bf16"}) {
    expect_forecast_of_the_peak(
        fmt::format("--data-path set --dataloader-type external --decoder-seq-length 512 "
                    "--max-position-embeddings 512 --vision-model-type clip --img-h 32 --img-w 32 "
                    "--patch-dim 4 --use-tiling --max-num-tiles 2 --use-thumbnail --tokenizer-type "
                    "ByteTokenizer --sft-template plain --vision-num-layers 2 --vision-hidden-size "
                    "64 --vision-ffn-hidden-size 256 --vision-num-attention-heads 2 {}",
                    flags));
  }
}

TEST_F(Plan, NeedsNoFilesAndWritesNone) {
  const Json json =
      plan(kLlama7B,
           "--dataset LLama-SFT --train-data absent.json --load absent --finetune "
           "--patch-tokenizer-type LLamaTokenizer --save saved --tensorboard-dir board "
           "--tensor-model-parallel-size 2 --world-size 16");
  EXPECT_EQ(json["parameters"], 6'738'415'616);  // As published.
  EXPECT_EQ(json["trainable_parameters"], json["parameters"]);
  EXPECT_EQ(json["dp"], 8);
  EXPECT_EQ(json["compared_ranks"], 16);
  EXPECT_TRUE(
      mentions(json["warnings"].dump(), {"no checkpoint in absent", "absent.json", "32000"}));
  EXPECT_TRUE(std::filesystem::is_empty(path()));

  const std::string absent = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model absent ";
  EXPECT_EQ(plan(kLlama7B, absent + "--vocab-size 32001")["parameters"], 6'738'415'616 + 2L * 4096);
  const Outcome refusal = bevatron(fmt::format("plan {} {}", kLlama7B, absent));
  EXPECT_EQ(refusal.status, 2);
  EXPECT_TRUE(mentions(refusal.err, {"--vocab-size is missing"}));
}

TEST_F(Plan, CountsFlopsAndTrafficAsTheTextbookDoes) {
  const Json json = plan(kLlama7B,
                         "--vocab-size 32768 --world-size 16 --tensor-model-parallel-size 2 "
                         "--pipeline-model-parallel-size 2 --global-batch-size 256");
  constexpr double kHidden = 4096;
  constexpr double kTokens = 256.0 * 4096;
  constexpr double kMatrices = 32 * kHidden * (4 * kHidden + 3 * 11008) + kHidden * 32768;
  constexpr double kScores = 32 * 2 * 4096 * kHidden;
  const auto expect_near = [](const Json& value, double expected, double tolerance) {
    EXPECT_NEAR(value.get<double>(), expected, tolerance * expected);
  };
  expect_near(json["flops_per_step"], 6 * kTokens * (kMatrices + kScores), 1e-12);
  expect_near(json["executed_flops_per_step"], 6 * kTokens * (kMatrices + kScores / 2), 1e-9);
  expect_near(json["pipeline_bubble"], 1.0 / (64 + 1), 1e-12);

  // A replica's hidden states in bf16. Each of a stage's 16 layers sums them four times, and the
  // embedding or the output layer once more.
  constexpr double kStates = kTokens / 4 * kHidden * 2;
  const Json& sent = json["sent_bytes_per_step"];
  expect_near(sent["tp"], (16 * 4 + 1) * kStates, 1e-3);
  expect_near(sent["pp"], kStates, 1e-3);
  const Json& stage = json["stages"][1];
  expect_near(sent["dp"], 2 * 0.75 * stage["gradient_bytes"].get<double>(), 1e-9);
  expect_near(stage["weight_bytes"], 2 * json["parameters"].get<double>() / 4, 1e-3);
  expect_near(stage["gradient_bytes"], 2 * stage["weight_bytes"].get<double>(), 1e-9);
  expect_near(stage["optimizer_bytes"], 6 * stage["weight_bytes"].get<double>(), 1e-6);
}

TEST_F(Plan, RanksTheLayoutsThatFitWithFlagsThatGiveThem) {
  const std::string cluster = "--vocab-size 32000 --device a100-40gb --world-size 8 ";
  const Json json = plan(kLlama7B, cluster + "--layouts 100");
  EXPECT_EQ(json["fits"], false);
  EXPECT_TRUE(mentions(json["warnings"].dump(), {"does not fit a100-40gb"}));
  ASSERT_GE(json["layouts"].size(), 6U);
  double previous = 0;
  for (const Json& layout : json["layouts"]) {
    expect_flags_give(layout, kLlama7B, cluster);
    EXPECT_GE(layout["estimated_step_seconds"].get<double>(), previous);
    previous = layout["estimated_step_seconds"];
  }
  EXPECT_TRUE(mentions(
      bevatron(fmt::format("plan {} {} --world-size 1", kLlama7B, cluster)).out,
      {"does not fit", "No layout fits 1 x a100-40gb", "The fewest that fit are", "not measured"}));
}

TEST_F(Plan, ListedLayoutsTrainAsOneRankDoes) {
  const Workspace workspace;
  const std::string run = fmt::format("{} --train-iters 2 ", kLlama);
  std::string command = Workspace::command("unused", run + "--nproc 4 --device h100 --json");
  command.replace(command.find("train"), std::string_view("train").size(), "plan");
  const Json layouts = parse_json(workspace.succeed(command).out, "the plan")["layouts"];
  ASSERT_EQ(layouts.size(), 5U);
  const Metrics alone = workspace.train("alone", run);
  for (int number = 0; const Json& layout : layouts) {
    const std::string flags = layout["flags"];
    SCOPED_TRACE(flags);
    expect_same_training(
        workspace.train(std::to_string(number++), fmt::format("{} --nproc 4 {}", run, flags)),
        alone, 1e-4);
  }
}

TEST_F(Plan, Llama3FitsWhenFullySharded) {
  const std::string sharded = fmt::format("{} --use-megatron-fsdp ", k8B);
  const Json usual = plan(kLlama3, sharded + "--world-size 8 --global-batch-size 128");
  EXPECT_EQ(usual["parameters"], 8'030'261'248);  // As published.
  EXPECT_LT(gibibytes(usual["device_bytes_per_rank"]), 52);
  const Json lengthy = plan(kLlama3, sharded +
                                         "--world-size 16 --context-parallel-size 16 "
                                         "--seq-length 131072 --global-batch-size 2");
  EXPECT_EQ(lengthy["cp"], 16);
  EXPECT_LT(gibibytes(lengthy["device_bytes_per_rank"]), 52);
}

// The flags of Megatron-LM's examples/llama/train_llama3_8b_h100_fp8.sh that bear on memory.
TEST_F(Plan, NvidiasRecipeForLlama3FitsItsEightGpus) {
  const Json json =
      plan(kLlama3,
           fmt::format("{} --world-size 8 --global-batch-size 128 --apply-layernorm-1p "
                       "--grad-reduce-in-bf16 --calculate-per-token-loss --fp8-format hybrid "
                       "--fp8-amax-history-len 1024 --fp8-amax-compute-algo max --fp8-param-gather "
                       "--context-parallel-size 1 --sequence-parallel "
                       "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
                       k8B));
  EXPECT_EQ(json["fits"], true) << json["device_bytes_per_rank"];
}

TEST_F(Plan, CountsTheTrafficOfShardsAndContextAsTheTextbookDoes) {
  constexpr double kWeights = 8'030'261'248;
  const auto expect_sent = [&](const std::string& flags, const char* axis, double bytes) {
    const Json json = plan(kLlama3, fmt::format("{} --world-size 8 {}", k8B, flags));
    EXPECT_NEAR(json["sent_bytes_per_step"][axis].get<double>() / bytes, 1, 0.01) << flags;
  };
  // Gradients are summed once in fp32 and weights gathered once in bf16, however long the step.
  for (const std::string batch : {"8", "128"}) {
    expect_sent("--use-distributed-optimizer --global-batch-size " + batch, "dp",
                kWeights * (4 + 2) * 7 / 8);
  }
  expect_sent("--grad-reduce-in-bf16 --global-batch-size 32", "dp", kWeights * (4 * 2 + 2) * 7 / 8);
  // Within each of two sets for each of four microbatches, and between the sets once.
  expect_sent(
      "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads "
      "--num-distributed-optimizer-instances 2 --global-batch-size 32",
      "dp", kWeights * ((4 * 4 + 2) * 3.0 / 4 + 4.0 / 4));
  // Queries, keys, values and outputs of a rank's 1,024 tokens, and then their gradients.
  expect_sent("--context-parallel-size 8 --cp-comm-type a2a --global-batch-size 1", "cp",
              32.0 * 1024 * (2 * 4096 + 2 * 1024) * 2 * 2 * 7 / 8);
}

TEST_F(Plan, ShowsWhatOffloadingMovesToTheHost) {
  const std::string run = fmt::format("{} --world-size 8 --use-megatron-fsdp ", k8B);
  const Json kept = plan(kLlama3, run);
  const Json moved = plan(kLlama3, run + "--optimizer-cpu-offload");
  EXPECT_EQ(kept["offloaded_bytes_per_rank"], 0);
  const double state = 12 * kept["parameters"].get<double>() / 8;
  EXPECT_NEAR(moved["offloaded_bytes_per_rank"].get<double>() / state, 1, 1e-3);
  EXPECT_LT(moved["stages"][0]["optimizer_bytes"].get<double>(), 1e-3 * state);
  // There and back, at three quarters of PCIe's 64 GB/s.
  EXPECT_NEAR(
      moved["estimated_step_seconds"].get<double>() - kept["estimated_step_seconds"].get<double>(),
      2 * state / 48e9, 0.01);
  EXPECT_TRUE(mentions(
      bevatron(
          fmt::format("plan --device h100 --layouts 0 {} {} --optimizer-cpu-offload", kLlama3, run))
          .out,
      {"weights, gradients and the optimizer's state, over 8 ranks", "89.7 GiB in a host"}));
}

TEST_F(Plan, SearchesWhereTheDefaultLayoutDoesNotSuitTheBatch) {
  const std::string run = fmt::format("{} --global-batch-size 16 ", k8B);
  const Json json = plan(kLlama3, run + "--world-size 64 --layouts 5");
  ASSERT_EQ(json["layouts"].size(), 5U);
  EXPECT_TRUE(mentions(json["warnings"].dump(), {"fastest layout", "not a multiple"}));
  EXPECT_EQ(json["dp"], json["layouts"][0]["dp"]);
  expect_flags_give(json["layouts"][0], kLlama3, run);
  // A layout that was asked for is still refused.
  EXPECT_EQ(bevatron(fmt::format("plan {} {} --device h100 --world-size 64 --sequence-parallel "
                                 "--tensor-model-parallel-size 2",
                                 kLlama3, run))
                .status,
            2);
}

TEST_F(Plan, SearchesContextRanksForLongSamplesAndKeepsTheBatch) {
  const std::string run = fmt::format("{} --seq-length 131072 ", k8B);
  const Json json = plan(kLlama3, run + "--world-size 16 --context-parallel-size 16 --layouts 1");
  ASSERT_EQ(json["layouts"].size(), 1U);
  const Json& best = json["layouts"][0];
  EXPECT_GT(best["cp"], 1);
  EXPECT_TRUE(has_flag(best, "--global-batch-size 1"));
  expect_flags_give(best, kLlama3, run);
}

TEST_F(Plan, SearchesTheMicrobatchOnlyWhereItChangesNoResult) {
  // The MLP's inner values of 64 samples take 32 GiB.
  const std::string run =
      "--num-layers 1 --hidden-size 512 --ffn-hidden-size 262144 --num-attention-heads 8 "
      "--seq-length 512 --micro-batch-size 64 --global-batch-size 64 --device rtx4090 "
      "--world-size 1 --layouts 1 ";
  const Json free = plan(kLlama3, run);
  ASSERT_EQ(free["layouts"].size(), 1U);
  EXPECT_LT(free["layouts"][0]["micro_batch_size"], 64);
  const Json held = plan(kLlama3, run + "--eod-mask-loss");
  EXPECT_TRUE(held["layouts"].empty());
  EXPECT_EQ(held["fits_with_micro_batch_1"], true);
  ASSERT_FALSE(held["fewest_ranks"].empty());
  EXPECT_EQ(held["fewest_ranks"][0]["micro_batch_size"], 64);
}

TEST_F(Plan, GivesTheFewestGpusThatFit) {
  const std::string run = fmt::format("{} --global-batch-size 128 --layouts 1 ", k70B);
  const Json json = plan(kLlama3, run + "--world-size 4");
  EXPECT_TRUE(json["layouts"].empty());
  ASSERT_EQ(json["fewest_ranks"].size(), 2U);
  const Json& offloaded = json["fewest_ranks"][0];
  const Json& plain = json["fewest_ranks"][1];
  EXPECT_TRUE(has_flag(offloaded, "--optimizer-cpu-offload"));
  EXPECT_EQ(plain["offloaded_bytes_per_rank"], 0);
  // Weights and gradients take 6 bytes each, or 5.1 GPUs. With the optimizer's 12 that is 15.4,
  // which leaves no room on two hosts.
  EXPECT_EQ(offloaded["world_size"], 6);
  EXPECT_EQ(plain["world_size"], 24);
  for (const Json& layout : {offloaded, plain}) expect_flags_give(layout, kLlama3, run);
}

TEST_F(Plan, LaysOutLlama405BOn16384Gpus) {
  const Json json = plan(
      kLlama3, fmt::format("{} --world-size 16384 --global-batch-size 2048 --layouts 1", k405B));
  EXPECT_EQ(json["parameters"], 405'853'388'800);  // As published.
  EXPECT_EQ(json["world_size"], 16384);
  EXPECT_EQ(json["fits"], true);
}

TEST_F(Plan, CountsTheWorkAndTrafficOfExperts) {
  const std::string run = fmt::format(
      "{} --world-size 128 --pipeline-model-parallel-size 8 --expert-model-parallel-size 8 "
      "--global-batch-size 256 ",
      kMixtral8x22B);
  const Json even = plan(kLargeMixture, run + "--expert-imbalance 1");
  EXPECT_EQ(even["parameters"], 140'620'634'112);  // As published.
  constexpr int64_t kExpert = 3L * 6144 * 16384;
  EXPECT_EQ(even["active_parameters"], 140'620'634'112 - 56L * 6 * kExpert);
  EXPECT_EQ(even["expert_dp"], 2);

  constexpr double kMatrices =
      56.0 * (6144 * (2 * 6144 + 2 * 1024 + 8) + 2 * kExpert) + 6144 * 32000;
  constexpr double kScores = 56.0 * 2 * 4096 * 6144;
  EXPECT_NEAR(even["executed_flops_per_step"].get<double>() /
                  (6.0 * 256 * 4096 * (kMatrices + kScores / 2)),
              1, 1e-9);

  // Each of a rank's 16 microbatches sends two rows for a token through 7 layers: there and back,
  // forwards and backwards. An eighth stays at home.
  const double rows = 16.0 * 4096 * 2 * 7 * 4 * 7 / 8;
  const Json& sent = even["sent_bytes_per_step"];
  EXPECT_NEAR(sent["all_to_all"].get<double>() / (rows * 6144 * 2), 1, 1e-3);
  // Half of the gradients in fp32, and of the weights in bf16.
  EXPECT_NEAR(sent["expert_dp"].get<double>() / (7.0 * kExpert * (4 + 2) / 2), 1, 1e-6);

  const Json uneven = plan(kLargeMixture, run);
  EXPECT_EQ(uneven["expert_imbalance"], 1.25);
  EXPECT_GT(uneven["peak_bytes_per_rank"], even["peak_bytes_per_rank"]);
  EXPECT_GT(uneven["estimated_step_seconds"], even["estimated_step_seconds"]);
  EXPECT_NEAR(uneven["executed_flops_per_step"].get<double>() /
                  even["executed_flops_per_step"].get<double>(),
              1, 1e-9);
  EXPECT_TRUE(
      mentions(bevatron(fmt::format("plan --layouts 0 {} {} --moe-expert-capacity-factor 1.1",
                                    kLargeMixture, run))
                   .out,
               {"39,152,031,744 parameters are active", "tensor 1 x expert 8 x data 2",
                "1.1 times an even share", "all-to-all"}));
}

TEST_F(Plan, SearchesExpertGridsAndUnevenStages) {
  const std::string cluster =
      fmt::format("{} --world-size 256 --global-batch-size 1024 ", kQwen235B);
  const Json json = plan(kLargeMixture, cluster + "--expert-model-parallel-size 128 --layouts 2");
  EXPECT_EQ(json["parameters"], 235'093'634'560);  // As published.
  EXPECT_EQ(json["fits"], false);
  ASSERT_EQ(json["layouts"].size(), 2U);
  const Json& best = json["layouts"][0];
  EXPECT_GT(best["ep"], 1);
  EXPECT_TRUE(mentions(best["flags"].get<std::string>(), {"--decoder-first-pipeline-num-layers"}));
  const Json again = plan(kLargeMixture, cluster + best["flags"].get<std::string>());
  EXPECT_EQ(again["fits"], true);
  for (const char* field : {"ep", "expert_tp", "peak_bytes_per_rank"}) {
    EXPECT_EQ(again[field], best[field]) << field;
  }
  // The tensor axis also sums the norms' gradients, which only some ranks' shards hold.
  for (const char* axis : {"pp", "dp", "all_to_all", "expert_dp"})
    EXPECT_EQ(again["sent_bytes_per_step"][axis], best["sent_bytes_per_step"][axis]) << axis;
}

TEST_F(Plan, CountsDeepSeekAsPublished) {
  const Json json = plan(
      kLargeMixture,
      "--num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128 "
      "--vocab-size 129280 --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 "
      "--qk-head-dim 128 --qk-pos-emb-head-dim 64 --v-head-dim 128 --qk-layernorm --num-experts "
      "256 "
      "--moe-router-topk 8 --moe-ffn-hidden-size 2048 --moe-shared-expert-intermediate-size 2048 "
      "--moe-layer-freq '([0]*3+[1]*58)' --moe-router-score-function sigmoid "
      "--moe-router-enable-expert-bias --expert-model-parallel-size 64");
  EXPECT_EQ(json["parameters"], 671'026'404'352);
  EXPECT_EQ(json["active_parameters"].get<int64_t>() / 1'000'000'000, 37);
  EXPECT_EQ(json["world_size"], 64);
}

TEST_F(Plan, AHugeJobIsComparedAtTheEndsOfItsAxes) {
  const std::string layout =
      "--vocab-size 32768 --tensor-model-parallel-size 4 --pipeline-model-parallel-size 2 ";
  const Json small = plan(kLlama7B, layout + "--world-size 16 --global-batch-size 16");
  const Json huge = plan(kLlama7B, layout + "--world-size 16384 --global-batch-size 16384");
  EXPECT_EQ(small["compared_ranks"], 16);
  EXPECT_EQ(huge["compared_ranks"], 3 * 2);
  EXPECT_NEAR(huge["executed_flops_per_step"].get<double>() /
                  small["executed_flops_per_step"].get<double>(),
              1024, 1e-6);
}

TEST_F(Plan, RefusesWhatTrainRefuses) {
  for (const char* flags : {"--tensor-model-parallel-size 3 --nproc 3", "--global-batch-size 6",
                            "--pipeline-model-parallel-size 4 --nproc 2",
                            "--num-experts 8 --expert-model-parallel-size 3 --nproc 3"}) {
    const Outcome planned = bevatron(fmt::format("plan --json {} {} {}", kRun, kMock, flags));
    EXPECT_EQ(planned.status, 2) << flags;
    EXPECT_EQ(planned.out, "");
    EXPECT_EQ(planned.err, bevatron(fmt::format("train {} {} {}", kRun, kMock, flags)).err);
  }
}

TEST_F(Plan, TrainRefusesWithThePlansFigure) {
  const std::string flags =
      fmt::format("{} --micro-batch-size 1000000 --global-batch-size 1000000", kMock);
  const double tebibytes = plan(kRun, flags)["peak_bytes_per_rank"].get<double>() / 0x1p40;
  const Outcome outcome = bevatron(fmt::format("train {} {}", kRun, flags));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(mentions(outcome.err, {"not enough memory", fmt::format("{:.1f} TiB", tebibytes)}));
}

}  // namespace
}  // namespace bevatron::test
