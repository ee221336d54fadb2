// A forecast of memory against the peak of the run itself.

#include "e2e/plan_fixture.h"
#include "support/images.h"

namespace bevatron::test::planning {
namespace {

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

}  // namespace
}  // namespace bevatron::test::planning
