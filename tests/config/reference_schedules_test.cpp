// Schedules that Megatron and DeepSpeed produced, reached from the same flags and files.

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "config/command_lines.h"

namespace bevatron {
namespace {

Json cases_in(const char* file) {
  const Json cases = read_json_file(test::shared_path("reference/core") / file);
  EXPECT_FALSE(cases.empty());
  return cases;
}

TrainConfig config_of(std::string line, const Json& deepspeed) {
  const test::TempFolder folder;
  if (!deepspeed.is_null()) {
    line += " --deepspeed_config " + folder.write("ds.json", deepspeed.dump()).string();
  }
  const std::string model =
      "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 1024 "
      "--mock-data --tokenizer-type ByteTokenizer --num-workers 0 ";
  return train_config(test::flags_of(model + line), 1, {});
}

void expect_close(double actual, double expected, int64_t iteration) {
  EXPECT_NEAR(actual, expected, 1e-12 * expected) << "iteration " << iteration;
}

TEST(ReferenceSchedules, LearningRates) {
  SKIP_WITHOUT_SHARED();
  for (const Json& reference : cases_in("lr.json")) {
    SCOPED_TRACE(reference["name"].get<std::string>());
    const TrainConfig config = config_of(reference["flags"], reference.value("ds_json", Json()));
    EXPECT_EQ(config.schedule.total_iterations(), reference["train_iters"].get<int64_t>());

    const std::vector<std::vector<double>> rows = reference["rows"];
    auto row = rows.begin();
    LrSchedule rates(config.learning_rate);
    Progress done;
    while (!config.schedule.finished(done)) {
      const StepSize size = config.schedule.next_step(done);
      const double used = rates.learning_rate();
      rates.advance(size.batch_size, done.tokens);
      done = after_step(done, size);
      if (row == rows.end() || (*row)[0] != static_cast<double>(done.iteration)) continue;
      EXPECT_EQ(size.batch_size, (*row)[1]);
      EXPECT_EQ(done.samples, (*row)[2]);
      expect_close(used, (*row)[3], done.iteration);
      expect_close(rates.learning_rate(), (*row)[4], done.iteration);
      if (row->size() > 5) {
        EXPECT_EQ(size.seq_length, (*row)[5]);
        EXPECT_EQ(done.tokens, (*row)[6]);
      }
      ++row;
    }
    EXPECT_TRUE(row == rows.end());
    EXPECT_EQ(done.iteration, reference["last_iteration"].get<int64_t>());
  }
}

constexpr const char* kAnyRun = "--train-iters 9 --lr 1 --micro-batch-size 1 --seq-length 1024 ";

TEST(ReferenceSchedules, LossScales) {
  SKIP_WITHOUT_SHARED();
  for (const Json& reference : cases_in("loss_scale.json")) {
    const std::string flags = reference["flags"];
    LossScaler scaler(config_of(kAnyRun + flags, reference.value("ds_json", Json())).loss_scale);
    std::vector<double> scales;
    for (const char overflow : reference["overflow"].get<std::string>()) {
      scaler.update(overflow == '1');
      scales.push_back(scaler.scale());
    }
    EXPECT_EQ(scales, reference["scale_after"].get<std::vector<double>>()) << reference["name"];
  }
}

TEST(ReferenceSchedules, Curricula) {
  SKIP_WITHOUT_SHARED();
  for (const Json& reference : cases_in("curriculum.json")) {
    const RunSchedule schedule =
        config_of(std::string(kAnyRun) + "--deepspeed",
                  Json::object({{"curriculum_learning", reference["curriculum_learning"]}}))
            .schedule;
    std::vector<std::vector<int64_t>> changes;
    Progress done;
    for (const int64_t last = reference["iterations"]; done.iteration < last;) {
      const StepSize size = schedule.next_step(done);
      done = after_step(done, size);
      if (changes.empty() || changes.back()[1] != size.seq_length) {
        changes.push_back({done.iteration, size.seq_length});
      }
    }
    EXPECT_EQ(changes, reference["changes"].get<decltype(changes)>()) << reference["name"];
    EXPECT_EQ(done.tokens, reference["length_sum"].get<int64_t>()) << reference["name"];
  }
}

}  // namespace
}  // namespace bevatron
