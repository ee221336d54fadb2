#include "e2e/plan_fixture.h"

namespace bevatron::test::planning {
namespace {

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

TEST_F(Plan, RefusesMoreRanksThanAJobMayHave) {
  const std::string planning = fmt::format("plan {} {} ", kRun, kMock);
  for (const std::string& words : std::initializer_list<std::string>{
           planning + "--world-size 16385", planning + "--nproc 16385",
           planning + "--tensor-model-parallel-size 256 --pipeline-model-parallel-size 128",
           "batches --world-size 16385", "retro query --world-size 16385",
           "run --plan --world-size 16385 script.sh"}) {
    const Outcome outcome = bevatron(words);
    EXPECT_EQ(outcome.status, 2) << words;
    EXPECT_TRUE(mentions(outcome.err, {"16384"})) << words;
  }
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
}  // namespace bevatron::test::planning
