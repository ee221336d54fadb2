// Checkpoints that Megatron-LM wrote, against the steps that it went on to take from them.

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

class MegatronRuns : public ::testing::Test, protected Workspace {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_SHARED();
    expected_ = read_json_file(shared_path("reference/megatron/expected.json"));
    experts_ = expected_["cases"]["moe_dist"];  // It has no optimizer to resume with.
    expected_["cases"].erase("moe_dist");
    // Megatron keeps its sums after logging the first step, so its second figure is a mean of two.
    Json& balancing = experts_["finetune"]["load_balancing_loss"];
    balancing[1] = 2 * balancing[1].get<double>() - balancing[0].get<double>();
    ASSERT_EQ(expected_["cases"].size(), 5);
    succeed(fmt::format("cp -r '{0}'/core/a_u16.* '{0}'/megatron/* . && chmod -R u+w .",
                        shared_path("reference").string()));
  }

  std::string training(const std::string& folder, std::string_view flags) const {
    return fmt::format("bevatron train {} --threads 1 --load {} {}",
                       expected_["run"].get<std::string>(), folder, flags);
  }

  void expect_steps(const std::string& folder, std::string_view flags, const Json& wanted) const {
    SCOPED_TRACE(fmt::format("{} {}", folder, flags));
    std::filesystem::remove(path() / "steps.jsonl");
    succeed(training(folder, flags) + " --metrics-file steps.jsonl");
    for (const char* field : {"loss", "grad_norm", "load_balancing_loss"}) {
      if (field == std::string_view("load_balancing_loss") && !wanted.contains(field)) continue;
      const std::vector<double> values = metrics("steps").column(field);
      ASSERT_EQ(values.size(), wanted[field].size());
      for (size_t step = 0; step < values.size(); ++step) {
        const double value = wanted[field][step];
        EXPECT_NEAR(values[step], value, 2e-5 * value) << field << " of step " << step;
      }
    }
  }

  Json expected_;
  Json experts_;
};

TEST_F(MegatronRuns, EachResumesAndFineTunesWithTheFlagsOfItsScript) {
  for (const auto& [name, reference] : expected_["cases"].items()) {
    const std::string flags =
        reference["model"].get<std::string>() + " " + reference["tokenizer"].get<std::string>();
    expect_steps(name, flags, reference["resume"]);
    expect_steps(name, flags + " --finetune --exit-interval 3", reference["finetune"]);
  }
}

TEST_F(MegatronRuns, EachResumesOnOtherLayouts) {
  for (const auto& [name, reference] : expected_["cases"].items()) {
    const bool has_two_layers = name != "llama_dist_tp2";
    expect_steps(name, "--nproc 4 --tensor-model-parallel-size 2 --use-distributed-optimizer",
                 reference["resume"]);
    expect_steps(name, has_two_layers ? "--nproc 2 --pipeline-model-parallel-size 2" : "--nproc 2",
                 reference["resume"]);
  }
}

TEST_F(MegatronRuns, AMixtureOfExpertsFineTunesOnAnyLayout) {
  const std::string script =
      experts_["model"].get<std::string>() + " " + experts_["tokenizer"].get<std::string>();
  for (const std::string& flags :
       {script, std::string("--nproc 2 --expert-model-parallel-size 2"),
        std::string("--nproc 4 --expert-model-parallel-size 2 --pipeline-model-parallel-size 2"),
        std::string("--nproc 4 --expert-model-parallel-size 2 --tensor-model-parallel-size 2 "
                    "--sequence-parallel --use-distributed-optimizer")}) {
    expect_steps("moe_dist", flags + " --finetune --exit-interval 3", experts_["finetune"]);
  }
}

TEST_F(MegatronRuns, AMixtureOfExpertsComesBackFromTheFilesOfItsRanks) {
  succeed(
      "bevatron convert --load moe_dist --save ranks --to megatron --tensor-model-parallel-size 2 "
      "--pipeline-model-parallel-size 2 --expert-model-parallel-size 2 --moe-grouped-gemm "
      "--transformer-impl transformer_engine");
  EXPECT_TRUE(std::filesystem::exists(path() / "ranks/iter_0000003/mp_rank_01_001_001"));
  expect_steps("ranks", "--finetune --exit-interval 3", experts_["finetune"]);
}

TEST_F(MegatronRuns, AConversionResumesLikeItsSource) {
  for (const std::string format : {"native", "megatron"}) {
    succeed(fmt::format("bevatron convert --load llama_dist_tp2 --save {0} --to {0}", format));
    expect_steps(format, "--tokenizer-type NullTokenizer --vocab-size 257",
                 expected_["cases"]["llama_dist_tp2"]["resume"]);
  }
}

TEST_F(MegatronRuns, AVocabSizeThatCountsTheEndTokenAlsoContinuesOurCheckpoint) {
  const std::string flags = "--tokenizer-type NullTokenizer --vocab-size 258 --save ours";
  for (const std::string_view more : {" --exit-interval 4", ""}) {
    succeed(training("llama_torch_distopt", flags + std::string(more)) +
            " --save-interval 1 --metrics-file ours.jsonl");
  }
  const double last = expected_["cases"]["llama_torch_distopt"]["resume"]["loss"][2];
  ASSERT_EQ(metrics("ours").steps.size(), 3);
  EXPECT_NEAR(metrics("ours").column("loss").back(), last, 2e-5 * last);
}

TEST_F(MegatronRuns, WithoutItsSecondFileTheOptimizerIsRefusedByName) {
  const std::string name = "llama_torch_distopt";
  std::filesystem::remove(path() / name / "iter_0000003/mp_rank_00/distrib_optim.pt");
  const std::string conversion = "bevatron convert --to native --save ours --load " + name;
  for (const std::string& line : {training(name, ""), conversion}) {
    const Outcome outcome = run(line);
    EXPECT_NE(outcome.status, 0);
    EXPECT_TRUE(mentions(outcome.err, {"distrib_optim.pt is missing", "--no-load-optim"}));
    succeed(line + " --no-load-optim");
  }
  expect_steps(name, "--finetune --exit-interval 3", expected_["cases"][name]["finetune"]);
}

}  // namespace
}  // namespace bevatron::test
