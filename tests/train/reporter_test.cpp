#include "train/reporter.h"

#include <cmath>

#include "support/files.h"
#include "support/messages.h"
#include "train/logging/event_file.h"

namespace bevatron {
namespace {

using test::mentions;

RunSchedule hundred_steps() { return {.global_batch = 8, .seq_length = 64, .train_iters = 100}; }

StepRecord record_of(int64_t iteration, double loss) {
  return {.progress = {iteration, 8 * iteration, 512 * iteration},
          .size = {8, 64},
          .loss = loss,
          .grad_norm = 1.5,
          .lr = 1e-4,
          .next_lr = 2e-4,
          .loss_scale = 1024,
          .next_loss_scale = 512,
          .seconds = 0.5,
          .flops_per_rank = 3e12,
          .params_norm = 7.25,
          .num_zeros = 11};
}

StepRecord skipped_record(int64_t iteration) {
  StepRecord record = record_of(iteration, NAN);
  record.grad_norm = INFINITY;
  record.skipped = true;
  return record;
}

/// What follows the time stamp, whose form is checked.
std::string after_stamp(const std::string& line) {
  std::string stamp = line.substr(0, 22);
  for (char& letter : stamp) letter = letter >= '0' && letter <= '9' ? '0' : letter;
  EXPECT_EQ(stamp, " [0000-00-00 00:00:00]");
  return line.substr(22);
}

TEST(LogLines, AverageTheIntervalInMegatronsFormat) {
  test::RecordedLog recorded;
  const auto reporter = make_reporter({.log_interval = 2}, hundred_steps(), recorded.log());
  reporter->step(record_of(1, 3));
  EXPECT_TRUE(mentions(recorded.info, {"iteration        1/", "lm loss: 3.000000E+00"}));
  recorded.info.clear();
  reporter->step(record_of(2, 2));
  EXPECT_EQ(
      after_stamp(recorded.info),
      " iteration        2/     100 | consumed samples:           16 | elapsed time per "
      "iteration (ms): 500.0 | learning rate: 2.000000E-04 | global batch size:     8 | lm "
      "loss: 2.500000E+00 | loss scale: 512.0 | grad norm: 1.500 | number of skipped "
      "iterations:   0 | number of nan iterations:   0 | tokens per second: 1024 | time left: "
      "49s |\n");
}

TEST(LogLines, HaveTheOptionalFieldsInTheirPlaces) {
  RunSchedule schedule = hundred_steps();
  schedule.curriculum = Curriculum{};
  schedule.train_tokens = 512 * 11;
  test::RecordedLog recorded;
  const ReportConfig everything{.log_interval = 1,
                                .throughput = true,
                                .params_norm = true,
                                .num_zeros = true,
                                .consumed_tokens = true};
  make_reporter(everything, schedule, recorded.log())->step(record_of(1, 3));
  EXPECT_TRUE(
      mentions(recorded.info,
               {"8 | consumed tokens:          512 | elapsed",
                "500.0 | throughput per GPU (TFLOP/s/GPU): 6.0 | learning",
                "1.500 | num zeros: 11 | params norm: 7.250 | curriculum seqlen:    64 | number",
                "time left: 5s |"}));
}

TEST(LogLines, LeaveSkippedStepsOutOfTheLoss) {
  test::RecordedLog recorded;
  const auto reporter = make_reporter({.log_interval = 2}, hundred_steps(), recorded.log());
  reporter->step(skipped_record(1));
  reporter->step(skipped_record(2));
  EXPECT_TRUE(mentions(recorded.info, {"size:     8 | loss scale: 512.0 | number of skipped "
                                       "iterations:   2 | number of nan iterations:   2 |"}));
  reporter->step(skipped_record(3));
  reporter->step(record_of(4, 3));
  EXPECT_TRUE(mentions(recorded.info, {"lm loss: 3.000000E+00", "skipped iterations:   1"}));
}

StepRecord with_experts(StepRecord record, double balancing_loss, ExpertLoads loads) {
  record.side_losses = {{"load_balancing_loss", balancing_loss}, {"mtp_1 loss", 4}};
  record.expert_loads = std::move(loads);
  return record;
}

TEST(LogLines, ShowSideLossesAfterTheLossAndLoadsAfterMegatronsFields) {
  test::RecordedLog recorded;
  const auto reporter = make_reporter({.log_interval = 3}, hundred_steps(), recorded.log());
  reporter->step(with_experts(skipped_record(1), NAN, {{{4, 4}, {0, 0}}, 1}));
  reporter->step(with_experts(record_of(2, 3), 1, {{{4, 4}, {2, 6}}, 2}));
  reporter->step(with_experts(record_of(3, 3), 1.5, {{{8, 0}, {2, 6}}, 4}));
  EXPECT_TRUE(
      mentions(recorded.info,
               {"lm loss: 3.000000E+00 | load_balancing_loss: 1.250000E+00 | mtp_1 loss: "
                "4.000000E+00 | loss scale",
                "nan iterations:   1 | dropped tokens: 7 | max expert load: 1.500 | tokens"}));
}

TEST(MetricsFile, HasSideLossesAndLoads) {
  const test::TempFolder folder;
  const Path file = folder / "metrics.jsonl";
  make_reporter({.metrics_file = file}, hundred_steps(), {})
      ->step(with_experts(record_of(1, 3), 1.25, {{{4, 4}, {2, 6}}, 2}));
  EXPECT_TRUE(test::contents_of(file).ends_with(
      R"("load_balancing_loss": 1.25, "mtp_1 loss": 4.0, "dropped_tokens": 2, )"
      R"("max_expert_load": 1.5, "tokens_per_expert": [[4, 4], [2, 6]]})"
      "\n"));
}

TEST(MetricsFile, ListsManyExpertsOnlyWithALogLineAndAtTheEnd) {
  const test::TempFolder folder;
  const ExpertLoads many{std::vector(3, std::vector<int64_t>(256, 1))};
  for (const int64_t iteration : {29, 30, 99, 100}) {
    const Path file = folder / std::to_string(iteration);
    make_reporter({.log_interval = 30, .metrics_file = file}, hundred_steps(), {})
        ->step(with_experts(record_of(iteration, 3), 1, many));
    const std::string line = test::contents_of(file);
    EXPECT_TRUE(mentions(line, {"max_expert_load"}));
    EXPECT_EQ(line.find("tokens_per_expert") != std::string::npos, iteration % 10 == 0);
  }
}

TEST(LogLines, PutValidationBetweenRules) {
  test::RecordedLog recorded;
  const auto reporter = make_reporter({}, hundred_steps(), recorded.log());
  reporter->evaluation(Evaluation::interval, {.iteration = 7}, 1);
  const std::string line =
      " validation loss at iteration 7 | lm loss value: 1.000000E+00 | lm loss PPL: 2.718282E+00 "
      "| ";
  const std::string rule(line.size() + 1, '-');
  EXPECT_EQ(recorded.info, rule + "\n" + line + "\n" + rule + "\n");
  reporter->evaluation(Evaluation::final_valid, {.iteration = 9}, 1);
  reporter->evaluation(Evaluation::final_test, {.iteration = 9}, 50);
  EXPECT_TRUE(mentions(recorded.info, {"iteration 9 on validation set |",
                                       "iteration 9 on test set |", "PPL: 4.851652E+08"}));
}

TEST(MetricsFile, HasEachLineAsSoonAsItsStepEnds) {
  const test::TempFolder folder;
  const Path file = folder / "new/folder/metrics.jsonl";
  const auto reporter = make_reporter({.metrics_file = file}, hundred_steps(), {});
  reporter->step(record_of(1, 0.1 + 0.2));
  EXPECT_EQ(test::contents_of(file),
            R"({"iteration": 1, "loss": 0.30000000000000004, "grad_norm": 1.5, "lr": 0.0001, )"
            R"("loss_scale": 1024.0, "skipped": false, "batch_size": 8, "seq_length": 64, )"
            R"("consumed_samples": 8, "consumed_tokens": 512, "step_seconds": 0.5, )"
            R"("params_norm": 7.25, "num_zeros": 11})"
            "\n");
  reporter->step(skipped_record(2));
  reporter->evaluation(Evaluation::interval, {.iteration = 2}, 2.5);
  reporter->evaluation(Evaluation::final_test, {.iteration = 2}, NAN);
  EXPECT_TRUE(mentions(test::contents_of(file),
                       {R"("loss": null, "grad_norm": null, "lr": 0.0001)", R"("skipped": true)",
                        "\n{\"iteration\": 2, \"valid_loss\": 2.5}\n",
                        "\n{\"iteration\": 2, \"test_loss\": null}\n"}));
}

TEST(MetricsFile, AppendsOnALineOfItsOwnAfterACutOne) {
  const test::TempFolder folder;
  const Path file = folder.write("metrics.jsonl", "{\"iter");
  for (const int64_t iteration : {1, 2}) {
    make_reporter({.metrics_file = file}, hundred_steps(), {})
        ->evaluation(Evaluation::interval, {.iteration = iteration}, 3);
  }
  EXPECT_EQ(test::contents_of(file),
            "{\"iter\n{\"iteration\": 1, \"valid_loss\": 3.0}\n{\"iteration\": 2, \"valid_loss\": "
            "3.0}\n");
}

TEST(Reporter, NamesAnOutputThatItCannotCreate) {
  const test::TempFolder folder;
  const Path file = folder.write("plain-file", "");
  for (const ReportConfig& config : {ReportConfig{.metrics_file = file / "metrics.jsonl"},
                                     ReportConfig{.tensorboard_folder = file}}) {
    EXPECT_TRUE(mentions(test::error_of([&] { make_reporter(config, hundred_steps(), {}); }),
                         {"plain-file"}));
  }
}

TEST(EventFile, UsesCastagnolisChecksum) {
  EXPECT_EQ(crc32c("123456789"), 0xE3069283);
  EXPECT_EQ(crc32c(std::string(32, '\0')), 0x8A9136AA);
}

// tests/oracles/test_tensorboard.py reads whole files with TensorBoard itself.
TEST(EventFile, FollowsItsIntervalAndEncodesScalars) {
  const test::TempFolder folder;
  const auto reporter = make_reporter(
      {.tensorboard_folder = folder / "events", .tensorboard_interval = 2}, hundred_steps(), {});
  const Path file = std::filesystem::directory_iterator(folder / "events")->path();
  reporter->step(record_of(1, 3));
  EXPECT_EQ(test::contents_of(file).find("lm loss"), std::string::npos);
  reporter->step(record_of(2, 2));
  using namespace std::string_view_literals;
  EXPECT_TRUE(mentions(test::contents_of(file),
                       {"brain.Event:2", "\x10\x02\x2a\x10\x0a\x0e\x0a\x07lm loss\x15\0\0\0\x40"sv,
                        "lm loss vs samples"}));
}

}  // namespace
}  // namespace bevatron
