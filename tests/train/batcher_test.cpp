// The engine of generation, over models that the rig trains.

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "formats/adapters/modules.h"
#include "infer/pool_size.h"
#include "support/local_mesh.h"
#include "support/messages.h"
#include "tensor/host.h"
#include "train/batches.h"

namespace bevatron::test {
namespace {

constexpr int64_t kGeneratedContext = 150;

TrainConfig with_long_context(TrainConfig config) {
  config.model.max_positions = kGeneratedContext;
  return config;
}

/// A model of each kind that generation treats in its own way.
std::map<std::string, TrainConfig> generating_families() {
  std::map<std::string, TrainConfig> all{{"gpt", small_gpt()},
                                         {"windows and sinks", small_with_options()},
                                         {"dynamic rotary", small_with_other_options()}};
  const auto add = [&](const std::string& name) -> ModelSpec& {
    return (all[name] = small_llama()).model;
  };
  all["dynamic rotary"].model.rotary.dynamic->original_positions = 45;
  add("long rotary").rotary.long_rope = {{1, 1.5, 2, 3}, {2, 4, 6, 9}, 45, 1.1};
  ModelSpec& hybrid = add("delta net");
  hybrid.delta_net_layers = LayerSet::every(hybrid.layers, 2);
  hybrid.delta_net = {.key_heads = 2, .value_heads = 4, .key_size = 6, .value_size = 5};
  ModelSpec& latent = add("latent with experts");
  latent.kv_groups = latent.heads;
  latent.latent = {.key_value_rank = 9, .plain_size = 4, .rotary_size = 4, .value_size = 5};
  latent.expert_layers = LayerSet::every(latent.layers, 1);
  latent.mixture = {.experts = 4, .width = 12, .shared_width = 8};
  ModelSpec& adapted = add("adapted") = latent;
  AdapterSpec adapter;
  for (const peft::Module& module : peft::modules_of(adapted, nullptr))
    adapter.modules.push_back({module.output_names(), 3, 6});
  adapted.adapter = adapter;
  for (auto& [name, config] : all) config = with_long_context(config);
  return all;
}

std::vector<int32_t> random_ids(int64_t count, uint64_t stream, std::vector<int32_t> start = {}) {
  for (int64_t i = 0; i < count; ++i)
    start.push_back(random_bits(RandomKey{}.with(stream), i) % 37);
  return start;
}

/// They share starts of all lengths, cross pages and the rotary limits, and one outgrows the
/// context.
std::vector<TokenRequest> mixed_requests() {
  const std::vector<int32_t> common = random_ids(40, 1);
  return {{.prompt = common, .max_tokens = 30, .seed = 1},
          {.prompt = random_ids(30, 2, common), .max_tokens = 9, .seed = 2, .scores_from = 55},
          {.prompt = {3}, .max_tokens = 50, .sampling = {.top_p = 0.9, .frequency_penalty = 0.3}},
          {.prompt = common, .max_tokens = 12, .seed = 3},
          {.prompt = random_ids(3, 3, common), .scores_from = 40},
          {.prompt = random_ids(100, 4, common), .max_tokens = 14, .slides = true},
          {.prompt = random_ids(5, 5, random_ids(32, 1)), .max_tokens = 40, .stop_ids = {7}},
          {.prompt = random_ids(30, 2, common), .max_tokens = 3, .seed = 4}};
}

int64_t bytes_of_pages(const Rig& rig, int64_t pages) {
  const CacheBytes bytes = cache_bytes_of(rig.config.model, rig.config.execution.dtype, 1);
  return pages * kPageTokens * bytes.per_token + 2 * 8 * bytes.per_state;
}

TEST(Batcher, GivesTheLogitsOfTheWholeText) {
  for (const auto& [name, config] : generating_families()) {
    SCOPED_TRACE(name);
    Mesh mesh;
    Rig rig(config, mesh);
    rig.step(TextSource(config));  // An adapter starts without effect.
    // Dynamic scaling leaves old keys as they are, and so differs from a whole pass past its limit.
    const int64_t tokens = config.model.rotary.dynamic ? 5 : 31;
    const Generated result =
        run_alone(rig, {.prompt = random_ids(40, 1), .max_tokens = tokens, .scores_from = 1});
    std::vector<int32_t> text = random_ids(40, 1);
    const auto whole_logits = [&] {
      return rig.model.whole().logits(
          load_microbatches(TextSource({random_ids(1, 0, text)}), {}).front());
    };
    const Tensor of_prompt = whole_logits();
    ASSERT_EQ(result.prompt_scores.size(), 39U);
    for (int64_t at = 1; at < 40; ++at) {
      const auto row = of_prompt.slice_rows(at - 1, 1).values<float>();
      double sum = 0;
      for (const float logit : row) sum += std::exp(logit);
      EXPECT_NEAR(result.prompt_scores[at - 1].logprob, row[text[at]] - std::log(sum), 2e-5);
      EXPECT_EQ(result.prompt_scores[at - 1].is_greedy, row[text[at]] == std::ranges::max(row));
    }
    for (int64_t i = 0; i < tokens; text.push_back(result.ids[i++])) {
      const auto row = whole_logits().slice_rows(39 + i, 1);
      const auto ours = result.logits.begin() + 37 * i;
      EXPECT_LT(relative_error({ours, ours + 37}, {row.data<float>(), row.data<float>() + 37}),
                2e-5)
          << i;
    }
  }
}

TEST(Batcher, NeighboursChunksPrefixesAndAFullPoolChangeNoBit) {
  for (auto [name, config] : generating_families()) {
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      SCOPED_TRACE(fmt::format("{}, {}", name, name_of(dtype)));
      config.execution.dtype = dtype;
      config.model.mixture.balancing.capacity = 0.5;
      Mesh mesh;
      Rig rig(config, mesh);
      if (config.model.adapter && dtype != DType::f16) rig.step(TextSource(config));
      const std::vector<TokenRequest> requests = mixed_requests();
      std::vector<Generated> alone;
      alone.reserve(requests.size());
      for (const TokenRequest& request : requests) alone.push_back(run_alone(rig, request));
      for (const auto& [limits, steps_apart] :
           {std::pair{BatchLimits{}, 0}, {{3, 7}, 4}, {{8, 20, bytes_of_pages(rig, 7)}, 1}}) {
        Batcher batcher = batcher_of(rig, limits);
        const std::vector<Generated> together = run_batch(batcher, requests, steps_apart);
        for (size_t i = 0; i < requests.size(); ++i) expect_same_bits(together[i], alone[i]);
      }
    }
  }
}

TEST(Batcher, RandomTrafficInASmallPoolChangesNoBitAndKeepsItsBound) {
  for (const char* name : {"gpt", "delta net"}) {
    SCOPED_TRACE(name);
    Mesh mesh;
    Rig rig(generating_families().at(name), mesh);
    std::mt19937 random(1);
    std::vector<TokenRequest> requests;
    std::vector<Generated> alone;
    for (uint64_t i = 0; i < 60; ++i) {
      std::vector<int32_t> start = random_ids(1 + random() % 70, random() % 3);
      if (i > 0 && random() % 3 == 0) {  // The next turn of an earlier one.
        const size_t earlier = random() % i;
        start = requests[earlier].prompt;
        start.insert(start.end(), alone[earlier].ids.begin(), alone[earlier].ids.end());
        start.resize(std::min<size_t>(start.size(), 120));
      }
      TokenRequest request{random_ids(random() % 9, 10 + i, start),
                           static_cast<int64_t>(random() % 40)};
      if (random() % 3 == 0) request.scores_from = 1 + random() % request.prompt.size();
      alone.push_back(run_alone(rig, requests.emplace_back(request)));
    }
    const int64_t before = rig.backend.memory_use().in_use;
    const BatchLimits limits{5, 16, bytes_of_pages(rig, 8)};
    Batcher batcher = batcher_of(rig, limits);
    for (const int steps_apart : {0, 9}) {
      const SequenceId leaving = batcher.submit({.prompt = random_ids(60, 0), .max_tokens = 50});
      batcher.step();
      batcher.cancel(leaving);
      const std::vector<Generated> together = run_batch(batcher, requests, steps_apart);
      for (size_t i = 0; i < requests.size(); ++i) expect_same_bits(together[i], alone[i]);
    }
    constexpr int64_t kIndexBytes = 8 * Arena::kAlignment;
    EXPECT_LE(rig.backend.memory_use().in_use - before, limits.cache_bytes + kIndexBytes);
  }
}

TEST(Batcher, APoolTakesWhatItsSizeSays) {
  for (const auto& [name, config] : generating_families()) {
    Mesh mesh;
    Rig rig(config, mesh);
    const BatchLimits limits{.cache_bytes = int64_t{8} << 20};
    const int64_t before = rig.backend.memory_use().in_use;
    Batcher batcher = batcher_of(rig, limits);
    run_batch(batcher, {{.prompt = {1, 2}, .max_tokens = 2}});
    EXPECT_NEAR(static_cast<double>(rig.backend.memory_use().in_use - before) / limits.cache_bytes,
                1, 0.002)
        << name;
    if (config.model.latent)
      EXPECT_EQ(cache_bytes_of(config.model, DType::f32, 1).per_token, 2 * (9 + 4) * 4);
  }
}

TEST(Batcher, AContextIsComputedOnceForItsChoicesAndForItsNextTurn) {
  for (const char* name : {"gpt", "delta net", "latent with experts"}) {
    SCOPED_TRACE(name);
    Mesh mesh;
    Rig rig(generating_families().at(name), mesh);
    Batcher batcher = batcher_of(rig, {.pass_tokens = 30});
    std::vector<TokenRequest> choices(8);
    for (int i = 0; i < 8; ++i)
      choices[i] = {.prompt = random_ids(3, 10 + i, random_ids(50, i / 4)), .scores_from = 50};
    run_batch(batcher, choices);
    EXPECT_EQ(batcher.computed_tokens(), 2 * 49 + 8 * 3);

    std::vector<int32_t> text = random_ids(20, 7);
    const Generated first = run_batch(batcher, {{.prompt = text, .max_tokens = 25}}).front();
    text.insert(text.end(), first.ids.begin(), first.ids.end());
    const TokenRequest next{.prompt = random_ids(6, 8, text), .max_tokens = 2};
    const Generated second = run_batch(batcher, {next}).front();
    EXPECT_EQ(second.cached_tokens, 44);
    expect_same_bits(second, run_alone(rig, next));
  }
}

TEST(Batcher, TensorParallelRanksFollowTheFirst) {
  for (auto [name, config] : generating_families()) {
    SCOPED_TRACE(name);
    std::vector<TokenRequest> requests = mixed_requests();
    requests.resize(5);
    for (TokenRequest& request : requests)
      request.max_tokens = std::min<int64_t>(request.max_tokens, 8);
    Mesh lone;
    Rig whole(config, lone);
    whole.step(TextSource(config));
    config.mesh.tp = config.model.kv_groups == 4 ? 4 : 2;
    config.execution.sequence_parallel = name != "gpt";
    if (config.model.has_experts()) config.mesh.experts = ExpertGrid{config.mesh.tp};
    run_on_local_mesh(config.mesh, [&, &config = config](Mesh& mesh) {
      Rig rig(config, mesh);
      rig.step(TextSource(config));
      if (mesh.tp->rank() > 0) {
        for (size_t i = 0; i <= requests.size(); ++i) batcher_of(rig).follow();
        return;
      }
      const std::vector<Generated> together = [&] {
        Batcher batcher = batcher_of(rig, {.pass_tokens = 17});
        batcher.step();
        return run_batch(batcher, requests, 2);
      }();
      for (size_t i = 0; i < requests.size(); ++i) {
        expect_same_bits(together[i], run_alone(rig, requests[i]));
        const Generated expected = run_alone(whole, requests[i]);
        ASSERT_EQ(together[i].ids, expected.ids);
        if (!expected.ids.empty())
          EXPECT_LT(relative_error(together[i].logits, expected.logits), 1e-4);
      }
    });
  }
}

TEST(Batcher, LeavesTrainingAsItWasAndDoesWithoutItsFp8) {
  TrainConfig config = generating_families().at("latent with experts");
  config.model.hidden_dropout = 0.2;
  config.model.mixture.balancing.microbatch_loss = 0.1;
  config.execution.fp8.emplace();
  const auto weights = [&](bool generates) {
    Mesh mesh;
    Rig rig(config, mesh);
    for (int step = 0; step < 2; ++step) {
      if (generates) run_alone(rig, {.prompt = {1, 2, 3}, .max_tokens = 4});
      rig.step(TextSource(config));
    }
    return rig.values(StateKind::master);
  };
  EXPECT_TRUE(weights(true) == weights(false));

  Mesh mesh;
  Rig narrow(config, mesh);
  config.execution.fp8.reset();
  Rig wide(config, mesh);
  expect_same_bits(run_alone(narrow, {{1, 2, 3}, 4}), run_alone(wide, {{1, 2, 3}, 4}));
}

TEST(Batcher, EndsAtAStopIdAtTheContextOrGoesOnPastIt) {
  Mesh mesh;
  Rig rig(small_gpt(), mesh);
  Batcher batcher(rig.model, rig.config.model, rig.backend, mesh, 30);
  TokenRequest request{.prompt = std::vector<int32_t>(9, 3), .max_tokens = 60, .slides = true};
  const std::vector<int32_t> all = run_batch(batcher, {request}).front().ids;
  ASSERT_EQ(all.size(), 60U);
  EXPECT_LT(std::ranges::max(all), 30);
  request.stop_ids = {all[9]};
  const Generated stopped = run_batch(batcher, {request}).front();
  EXPECT_EQ(stopped.ids, std::vector(all.begin(), std::ranges::find(all, all[9]) + 1));
  EXPECT_EQ(stopped.finish, Finish::stop);
  const Generated full = run_batch(batcher, {{request.prompt, 60}}).front();
  EXPECT_EQ(full.ids, std::vector(all.begin(), all.begin() + 3));
  EXPECT_EQ(full.finish, Finish::context);
  EXPECT_EQ(run_batch(batcher, {{.prompt = {1}}}).front().finish, Finish::length);
}

TEST(Batcher, RefusesWhatCannotRun) {
  Mesh mesh;
  Rig rig(with_long_context(small_gpt()), mesh);
  Batcher batcher = batcher_of(rig, {.cache_bytes = bytes_of_pages(rig, 3)});
  EXPECT_EQ(batcher.context(), 64);
  const auto refusal = [&](const TokenRequest& request) {
    return error_of([&] { batcher.submit(request); });
  };
  EXPECT_TRUE(mentions(refusal({random_ids(65, 0), 1}), {"65 tokens", "--cache-memory-gb"}));
  EXPECT_TRUE(mentions(refusal({random_ids(151, 0), 1}), {"sees only 150"}));
  EXPECT_TRUE(mentions(refusal({}), {"no tokens"}));
  EXPECT_TRUE(mentions(refusal({{37}}), {"id 37"}));
  EXPECT_TRUE(mentions(refusal({{1}, 1, {.logit_bias = {{-1, 2}}}}), {"id -1"}));
  EXPECT_TRUE(mentions(refusal({{1}, 1, {.temperature = NAN}}), {"temperature"}));
  EXPECT_TRUE(mentions(refusal({.prompt = {1}, .scores_from = 0}), {"position"}));
  EXPECT_TRUE(batcher.idle());
  EXPECT_TRUE(mentions(error_of([&] { batcher_of(rig, {.cache_bytes = 100}); }), {"raise"}));
}

}  // namespace
}  // namespace bevatron::test
