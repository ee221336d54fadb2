#include <algorithm>

#include "config/command_lines.h"
#include "config/flags/flag_table.h"
#include "config/list_expression.h"

namespace bevatron {
namespace {

using test::flags_of;
using test::mentions;
using test::refusal_of;
using test::small_run;
using test::small_run_without;
using test::text_files;

TEST(TrainConfig, HasMegatronsDefaults) {
  const TrainConfig config = small_run("", 3);
  EXPECT_EQ(config.model, (ModelSpec{.layers = 4,
                                     .hidden = 96,
                                     .ffn_hidden = 384,
                                     .heads = 4,
                                     .kv_groups = 4,
                                     .head_size = 24,
                                     .vocab_size = 257,
                                     .max_positions = 16}));
  EXPECT_EQ(config.learning_rate,
            (LrScheduleConfig{.max_lr = 1e-3, .decay_samples = 60, .weight_decay_samples = 60}));
  EXPECT_EQ(config.mesh.dp, 3);
  EXPECT_EQ(config.schedule.global_batch, 6);
  EXPECT_EQ(
      text_files(train_config(flags_of(small_run_without("--mock-data") + "--data-path a"), 1, {}))
          .split,
      (PerPart<double>{969, 30, 1}));
  EXPECT_EQ(config.data.eod, 256);
  EXPECT_EQ(config.data.order.dp_size, 3);
  EXPECT_EQ(config.optimizer.settings[1], 0.999);
  EXPECT_EQ(config.loss_scale.rule, LossScaleRule::fixed);
  EXPECT_EQ(config.seed, 1234U);
  EXPECT_FALSE(config.save);
}

TEST(TrainConfig, BuildsALlama) {
  const ModelSpec model =
      small_run(
          "--swiglu --normalization RMSNorm --disable-bias-linear --add-qkv-bias "
          "--position-embedding-type rope --rotary-base 500000 --use-rope-scaling "
          "--rope-scaling-factor 32 --group-query-attention --num-query-groups 2 "
          "--untie-embeddings-and-output-weights --hidden-dropout 0")
          .model;
  EXPECT_EQ(model.ffn_hidden, 256);
  EXPECT_EQ(model.activation, Activation::swiglu);
  EXPECT_EQ(model.norm.kind, NormKind::rms);
  EXPECT_EQ(model.positions, PositionKind::rotary);
  EXPECT_EQ(model.rotary, (RotaryConfig{.base = 5e5, .llama3 = Llama3Scaling{.factor = 32}}));
  EXPECT_EQ(model.kv_groups, 2);
  EXPECT_TRUE(model.qkv_bias);
  EXPECT_FALSE(model.linear_bias || model.tied_output);
  EXPECT_EQ(model.hidden_dropout, 0);
}

TEST(TrainConfig, GeluIsExactWhereMegatronsIs) {
  EXPECT_EQ(small_run("--disable-bias-linear").model.activation, Activation::gelu_erf);
  EXPECT_EQ(small_run("--no-bias-gelu-fusion").model.activation, Activation::gelu_erf);
  EXPECT_EQ(small_run("--disable-bias-linear --openai-gelu").model.activation,
            Activation::gelu_tanh);
}

TEST(TrainConfig, WarnsOfFlagsThatLackTheirSwitch) {
  test::RecordedLog recorded;
  const TrainConfig config = small_run(
      "--num-query-groups 2 --rotary-base 5 --loss-scale 8 --async-save", 1, recorded.log());
  EXPECT_EQ(config.model.kv_groups, 4);
  EXPECT_TRUE(mentions(recorded.warnings, {"--group-query-attention", "--rotary-base has no effect",
                                           "without --fp16", "without --save"}));
  EXPECT_EQ(small_run("--num-key-value-heads 2").model.kv_groups, 2);
}

TEST(TrainConfig, MockDataNeedsOnlyAVocabularySize) {
  const std::string line = small_run_without("--tokenizer-type") + "--vocab-size 50257";
  const TrainConfig alone = train_config(flags_of(line), 1, {});
  EXPECT_EQ(alone.model.vocab_size, 50257);
  EXPECT_EQ(alone.data.eod, 50256);
  EXPECT_EQ(small_run("--tokenizer-type NullTokenizer --vocab-size 100").model.vocab_size, 101);
}

TEST(TrainConfig, ReadsBlendsAndSplits) {
  const test::TempFolder folder;
  const auto data_of = [](const std::string& more) {
    return text_files(train_config(flags_of(small_run_without("--mock-data") + more), 1, {}));
  };
  const TextFiles weighted = data_of("--data-path 3 a 1 b --split 98/2");
  EXPECT_EQ(weighted.blend.prefixes, (std::vector<Path>{"a", "b"}));
  EXPECT_EQ(weighted.blend.weights, (std::vector<double>{3, 1}));
  EXPECT_EQ(weighted.split, (PerPart<double>{98, 2, 0}));
  EXPECT_EQ(
      data_of("--data-args-path " + folder.write("blend", "3 a\r\n1 b\n").string()).blend.weights,
      weighted.blend.weights);
  EXPECT_TRUE(data_of("--data-path a b").blend.weights.empty());
  EXPECT_EQ(data_of("--train-data a --valid-data-path b").part_blends[1].prefixes[0], "b");

  const auto refusal = [&](const std::string& more) {
    return test::usage_error_of([&] { data_of(more); });
  };
  EXPECT_TRUE(mentions(refusal("--data-path 1 a b"), {"'b' has no weight"}));
  EXPECT_TRUE(mentions(refusal("--data-path 1 a nan b"), {"weight nan of b"}));
  EXPECT_TRUE(mentions(refusal("--valid-data-path a"), {"--train-data-path is missing"}));
  EXPECT_TRUE(mentions(refusal("--data-path a --test-data-path b"), {"exclude each other"}));
}

TEST(TrainConfig, ReadsEachSpellingOfALayout) {
  const std::string two_stages = "--pipeline-model-parallel-size 2 --global-batch-size 8 ";
  const auto split_of = [&](const char* more) {
    return small_run(two_stages + more, 2).execution.pipeline;
  };
  EXPECT_EQ(split_of("--num-layers-per-virtual-pipeline-stage 1").chunks_per_rank, 2);
  EXPECT_EQ(split_of("--num-virtual-stages-per-pipeline-rank 2").chunks_per_rank, 2);
  EXPECT_EQ(split_of("--num-layers 5 --decoder-last-pipeline-num-layers 2").last_stage_layers, 2);
  EXPECT_EQ(split_of("--num-layers-in-first-pipeline-stage 3").first_stage_layers, 3);

  const TrainConfig odd = small_run(
      "--tensor-model-parallel-size 2 --sequence-parallel "
      "--seq-length 15 --make-vocab-size-divisible-by 1",
      4);
  EXPECT_TRUE(odd.execution.sequence_parallel);
  EXPECT_EQ(odd.mesh.dp, 2);
}

TEST(TrainConfig, ReadsRecomputationAndPrecision) {
  const auto execution = [](const char* more) { return small_run(more).execution; };
  EXPECT_EQ(execution("--recompute-activations").recompute.mode, RecomputeMode::selective);
  EXPECT_EQ(execution("--recompute-granularity full").recompute.mode, RecomputeMode::uniform);
  const ExecutionConfig block = execution(
      "--checkpoint-activations --recompute-method block --checkpoint-num-layers 3 "
      "--partition-activations");
  EXPECT_EQ(block.recompute.mode, RecomputeMode::block);
  EXPECT_EQ(block.recompute.layers, 3);
  EXPECT_TRUE(block.partition_saved_inputs);
  const Recompute old =
      execution("--activations-checkpoint-method block --activations-checkpoint-num-layers 2")
          .recompute;
  EXPECT_EQ(old.mode, RecomputeMode::block);
  EXPECT_EQ(old.layers, 2);

  const ExecutionConfig fp8 =
      execution("--bf16 --fp8-hybrid --fp8-amax-compute-algo max --fp8-amax-history-len 1024");
  EXPECT_EQ(fp8.dtype, DType::bf16);
  EXPECT_TRUE(fp8.fp8->hybrid && fp8.fp8->history_max && fp8.fp8->history_length == 1024);
  EXPECT_FALSE(execution("--fp8-format e4m3").fp8->hybrid);
  EXPECT_EQ(small_run("--fp16").loss_scale.initial, 0x1p32);
  EXPECT_EQ(small_run("--fp16 --loss-scale 8").loss_scale.rule, LossScaleRule::fixed);
}

TEST(TrainConfig, ReadsSavingExitsAndSchedules) {
  const TrainConfig config = small_run(
      "--save out --save-interval 5 --async-save --keep-last-checkpoints 2 --no-save-optim "
      "--exit-duration-in-mins 1.5 --exit-interval 7 --override-lr-scheduler --no-load-optim "
      "--lr-decay-style WSD --lr-wsd-decay-iters 3 --lr-wsd-decay-style cosine "
      "--weight-decay-incr-style linear --start-weight-decay 0 --end-weight-decay 0.1");
  EXPECT_TRUE(config.save->async && config.save->keep_last == 2 && config.save_interval == 5);
  EXPECT_FALSE(config.save_optimizer || config.load.optimizer);
  EXPECT_EQ(config.exit_after_seconds, 90);
  EXPECT_EQ(config.exit_interval, 7);
  EXPECT_EQ(config.load.schedule_conflict, ScheduleConflict::use_given);
  EXPECT_EQ(config.learning_rate,
            (LrScheduleConfig{.max_lr = 1e-3,
                              .decay_samples = 20,
                              .style = DecayStyle::wsd,
                              .wsd_decay_samples = 6,
                              .wsd_style = WsdDecayStyle::cosine,
                              .start_weight_decay = 0,
                              .end_weight_decay = 0.1,
                              .weight_decay_samples = 20,
                              .weight_decay_style = WeightDecayStyle::linear}));
}

TEST(TrainConfig, ReportsAllProblemsTogether) {
  EXPECT_TRUE(mentions(
      refusal_of("--hiden-size 8 --min-lr nan --fp16 --bf16 --use-mup --num-attention-heads 5 "
                 "--global-batch-size 3 --save out"),
      {"7 problems", "--hiden-size", "--min-lr nan", "--fp16 and --bf16", "--use-mup",
       "--num-attention-heads 5", "--global-batch-size 3", "--save-interval is missing"}));
  EXPECT_TRUE(mentions(
      test::usage_error_of([] { train_config(flags_of(""), 1, {}); }),
      {"--tokenizer-type", "--seq-length", "--num-layers", "--hidden-size", "--num-attention-heads",
       "--micro-batch-size", "--train-iters", "--data-path", "--lr is missing"}));
}

TEST(TrainConfig, OneBadValueIsOneProblem) {
  for (const std::string flag :
       {"--num-layers", "--hidden-size", "--num-attention-heads", "--lr", "--seq-length",
        "--micro-batch-size", "--train-iters", "--tokenizer-type", "--global-batch-size"}) {
    EXPECT_TRUE(refusal_of(flag + " -3").starts_with(flag + " -3: ")) << refusal_of(flag + " -3");
  }
}

TEST(TrainConfig, RefusesContradictions) {
  const std::pair<const char*, const char*> cases[] = {
      {"--max-position-embeddings 8", "--seq-length 16 is above --max-position-embeddings 8"},
      {"--no-position-embedding", "needs --position-embedding-type"},
      {"--use-rotary-position-embeddings --rotary-percent 0.3", "is 7; make that even"},
      {"--group-query-attention --num-query-groups 3", "not a multiple of --num-query-groups 3"},
      {"--swiglu --squared-relu", "exclude each other"},
      {"--swiglu --geglu", "exclude each other"},
      {"--window-size 4,4", "--window-size 4,4 must be N,0"},
      {"--window-size 4", "--window-size 4 must be N,0"},
      {"--window-attn-skip-freq [1,0]", "lists 2 layers, but the model has 4"},
      {"--no-rope-freq 0", "must be a number above 0"},
      {"--no-rope-freq [0,1,2,0]", "a list of 0 and 1"},
      {"--qk-norm-across-heads", "needs --normalization RMSNorm"},
      {"--qk-norm-across-heads --qk-layernorm", "exclude each other"},
      {"--embedding-padding-id 100000", "--embedding-padding-id is 100000"},
      {"--position-embedding-type yarn --use-rope-scaling", "every other rotary scaling"},
      {"--position-embedding-type yarn --rotary-percent 0.5", "--rotary-percent does not go with"},
      {"--position-embedding-type yarn --rotary-interleaved", "--rotary-interleaved does not go"},
      {"--position-embedding-type yarn --window-size 4,0 --window-rotary-base 50",
       "--position-embedding-type yarn would have no effect"},
      {"--position-embedding-type rope --window-size 4,0 --window-rotary-base 50 --rotary-base 99",
       "--rotary-base would have no effect"},
      {"--qk-l2-norm --qk-layernorm", "--qk-l2-norm excludes"},
      {"--position-embedding-type rope --longrope-long-factors 1 2", "has 2 numbers"},
      {"--swiglu --hidden-size 16", "--ffn-hidden-size is missing"},
      {"--train-samples 100", "--train-iters and --train-samples exclude"},
      {"--lr-warmup-samples 4", "--lr-warmup-samples does not go with --train-iters"},
      {"--rampup-batch-size 2 2 10", "give --train-samples"},
      {"--lr-warmup-iters 2 --lr-warmup-fraction 0.1", "exclude each other"},
      {"--lr-warmup-iters 5 --lr-decay-iters 5", "must be below --lr-decay-iters"},
      {"--lr-decay-style WSD", "--lr-wsd-decay-iters is missing"},
      {"--lr-warmup-tokens 5", "--lr-decay-tokens is missing"},
      {"--min-lr 1", "--min-lr 1 is above --lr 0.001"},
      {"--start-weight-decay 0", "needs --weight-decay-incr-style"},
      {"--fp16 --min-loss-scale 8 --initial-loss-scale 4", "--min-loss-scale 8 is above"},
      {"--fp8-hybrid --fp8-format e4m3", "both"},
      {"--split 0,1,0", "leaves no training data"},
      {"--split 1,-1", "--split 1,-1"},
      {"--split 1,1,1,1", "up to three"},
      {"--data-path a", "--data-path and --mock-data exclude"},
      {"--tokenizer-type GPT2BPETokenizer --vocab-file v", "--merge-file is missing"},
      {"--override-lr-scheduler --use-checkpoint-lr-scheduler", "exclude each other"},
      {"--finetune", "--finetune needs a checkpoint"},
      {"--train-iters 100_000_000_000 --global-batch-size 1000", "--train-iters asks for 1.0e+14"},
      {"--micro-batch-size 1_000_000 --seq-length 1_000_000", "that a microbatch may hold"},
      {"--num-layers 10000 --hidden-size 262144", "parameters"},
  };
  for (const auto& [more, expected] : cases) EXPECT_TRUE(mentions(refusal_of(more), {expected}));
}

TEST(TrainConfig, ChoosesLayersAsMegatronDoes) {
  const auto model = [](const std::string& flags) {
    return small_run("--position-embedding-type rope --window-size (7,0) " + flags).model;
  };
  EXPECT_EQ(model("").attention_window, 8);
  EXPECT_EQ(model("--window-attn-skip-freq 3").layers_without_window, LayerSet{{2}});
  EXPECT_EQ(model("--window-attn-skip-freq ([0]+[1])*2").layers_without_window, (LayerSet{{0, 2}}));
  EXPECT_EQ(model("--window-attn-skip-freq 1").attention_window, 0);
  EXPECT_EQ(model("--no-rope-freq 2").layers_without_rotary, (LayerSet{{1, 3}}));
  EXPECT_EQ(model("--no-rope-freq [1]+3*[0,]").layers_without_rotary, LayerSet{{0}});
  for (const char* text : {"", "[1", "[1]*", "[1]*[1]", "([1]", "[1]]", "[-1]", "[1]*999*999"}) {
    EXPECT_FALSE(parse_list_expression(text)) << text;
  }
  EXPECT_FALSE(parse_list_expression(std::string(100000, '(')));
}

TEST(TrainConfig, RefusesLayoutsThatDoNotDivide) {
  const std::string tp = "--tensor-model-parallel-size ";
  const std::string pp = "--pipeline-model-parallel-size ";
  const std::pair<std::string, const char*> cases[] = {
      {tp + "4", "needs a multiple of 4 ranks, but there are 6"},
      {tp + "3", "--num-attention-heads 4 is not a multiple"},
      {tp + "2 --group-query-attention", "--num-query-groups 1 is not a multiple"},
      {tp + "2 --ffn-hidden-size 9", "--ffn-hidden-size 9 is not a multiple"},
      {pp + "3", "--num-layers 4 is not a multiple"},
      {pp + "3 --decoder-first-pipeline-num-layers 3", "1 of --num-layers 4 remain for 2"},
      {"--decoder-last-pipeline-num-layers 1", "above 1"},
      {"--num-layers-per-virtual-pipeline-stage 2", "interleaves a pipeline"},
      {pp + "2 --num-virtual-stages-per-pipeline-rank 3", "does not divide a stage's 2 layers"},
      {pp + "2 --num-virtual-stages-per-pipeline-rank 2", "make it a multiple of 12"},
      {"--global-batch-size 8", "--micro-batch-size 2 x 6 data-parallel ranks"},
  };
  for (const auto& [more, expected] : cases) EXPECT_TRUE(mentions(refusal_of(more, 6), {expected}));
}

TEST(TrainConfig, ChecksEverySizeOfARamp) {
  const auto refusal = [](const std::string& more, int world_size) {
    const std::string line =
        small_run_without("--train-iters") + "--train-samples 100 --global-batch-size 16 " + more;
    return test::usage_error_of([&] { train_config(flags_of(line), world_size, {}); });
  };
  EXPECT_TRUE(mentions(refusal("--rampup-batch-size 2 0 9", 1), {"at least 1"}));
  EXPECT_TRUE(mentions(refusal("--rampup-batch-size 2 4 9", 1), {"whole increments"}));
  EXPECT_TRUE(mentions(refusal("--rampup-batch-size 4 2 9", 2), {"each size must be a multiple"}));
  EXPECT_TRUE(mentions(refusal("--rampup-batch-size 4 2 9 --pipeline-model-parallel-size 2 "
                               "--num-virtual-stages-per-pipeline-rank 2",
                               2),
                       {"--rampup-batch-size gives a batch of 6"}));
}

TEST(TrainConfig, EachNumberAtEitherEndOfItsRangeIsRefusedOrGivesASoundRun) {
  for (const FlagSpec& spec : flag_table()) {
    if (spec.type.kind != ValueKind::integer && spec.type.kind != ValueKind::real) continue;
    for (const double value : {spec.type.min, spec.type.max}) {
      const std::string more = fmt::format("{} {:.0f}", spec.name, value);
      try {
        const TrainConfig config = small_run(more);
        EXPECT_GT(parameter_count(config.model), 0) << more;
        EXPECT_GE(std::ranges::min(config.schedule.requested_samples()), 0) << more;
        EXPECT_GE(LrSchedule(config.learning_rate).learning_rate(), 0) << more;
      } catch (const UsageError& error) {
        EXPECT_TRUE(mentions(error.what(), {"--"})) << more;
      }
    }
  }
}

}  // namespace
}  // namespace bevatron
