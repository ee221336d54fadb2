#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "config/command_lines.h"
#include "config/pipeline_layout.h"

namespace bevatron::test {
namespace {

using LayerCounts = std::vector<int64_t>;

Json megatrons_pipelines(const char* list) {
  return read_json_file(source_path("tests/fixtures/pipelines/megatron.json"))[list];
}

PipelineSplit split_on(int ranks, const std::string& flags) {
  return small_run(fmt::format("--pipeline-model-parallel-size {} --global-batch-size 48 {}", ranks,
                               flags),
                   ranks)
      .execution.pipeline;
}

TEST(PipelineSettings, LayoutsAreWrittenOutOrRefusedAsInMegatron) {
  int valid = 0;
  for (const Json& known : megatrons_pipelines("layouts")) {
    const WrittenLayout ours = write_out_layout(known["layout"].get<std::string>());
    EXPECT_EQ(ours.fault.empty() ? Json(ours.stages) : Json(), known["stages"]) << known["layout"];
    valid += ours.fault.empty() ? 1 : 0;
  }
  EXPECT_GT(valid, 20);
}

TEST(PipelineSettings, TheEndsCountAsLayersAsInMegatron) {
  for (const Json& known : megatrons_pipelines("counted_ends")) {
    const std::string flags =
        fmt::format("--num-layers {} --num-virtual-stages-per-pipeline-rank {} {} {}",
                    known["layers"].get<int>(), known["chunks"].get<int>(),
                    known["ends"][0] ? "--account-for-embedding-in-pipeline-split" : "",
                    known["ends"][1] ? "--account-for-loss-in-pipeline-split" : "");
    EXPECT_EQ(Json(split_on(known["ranks"], flags).stage_layers), known["counts"]) << flags;
  }
}

TEST(PipelineSettings, EachWayGivesItsStages) {
  const PipelineSplit quoted =
      split_on(2, R"(--pipeline-model-parallel-layout "Et\|\(t\|\)*2,tL")");
  EXPECT_EQ(quoted.stage_layers, (LayerCounts{1, 1, 1, 1}));
  EXPECT_EQ(quoted.chunks_per_rank, 2);
  EXPECT_EQ(split_on(3, "--standalone-embedding-stage --num-layers-per-virtual-pipeline-stage 1")
                .stage_layers,
            (LayerCounts{0, 1, 1, 0, 1, 1}));
  // Five microbatches are no multiple of the ranks.
  EXPECT_EQ(split_on(2,
                     "--num-layers-per-virtual-pipeline-stage 1 --global-batch-size 10 "
                     "--microbatch-group-size-per-virtual-pipeline-stage 3")
                .microbatch_group,
            3);
}

TEST(PipelineSettings, WhatCannotBeLaidOutIsRefused) {
  const std::string two = "--global-batch-size 8 --pipeline-model-parallel-size 2 ";
  const std::string layout = two + "--pipeline-model-parallel-layout ";
  for (const auto& [flags, words] : std::initializer_list<std::pair<std::string, const char*>>{
           {layout + "Ett|t|tL", "has 3 stages"},
           {layout + "Ett|tL", "has 3 layers (t), but --num-layers is 4"},
           {layout + "Ett|ttmL", "--mtp-num-layers is 0"},
           {layout + "Ett|ttx", "stray 'x'"},
           {layout + "E((t|)*2)*2L", "nested"},
           {layout + "E(t*99999)*99999999999999999999L", "over 100000"},
           {layout + "Ett|ttL --account-for-loss-in-pipeline-split", "exclude each other"},
           {layout + "Ett|ttL --num-virtual-stages-per-pipeline-rank 1", "exclude each other"},
           {"--pipeline-model-parallel-layout Ett|ttL", "above 1"},
           {two + "--account-for-loss-in-pipeline-split", "counts as 5"},
           {two + "--standalone-embedding-stage --decoder-last-pipeline-num-layers 1", "exclude"},
           {"--standalone-embedding-stage", "above 1"},
           {layout + "Et|t|t|tL --microbatch-group-size-per-virtual-pipeline-stage 1",
            "cannot fill"}}) {
    EXPECT_TRUE(mentions(refusal_of(flags, 2), {words})) << flags;
  }
}

TEST(RecomputedModules, AreThoseNamedAndOnlyUnderSelectiveRecomputation) {
  const auto selected = [](const char* flags) {
    return small_run(flags).execution.recompute.selected();
  };
  EXPECT_TRUE(selected("--recompute-activations").core);
  const auto named = selected("--recompute-activations --recompute-modules layernorm mlp");
  EXPECT_TRUE(named.mlp && !named.core && !named.mixture);
  EXPECT_FALSE(selected("--recompute-modules mlp").mlp);
  const auto older = selected("--num-experts 4 --moe-layer-recompute");
  EXPECT_TRUE(older.mixture && older.core);
  EXPECT_TRUE(mentions(refusal_of("--recompute-modules attention"), {"attention", "core_attn"}));
}

}  // namespace
}  // namespace bevatron::test
