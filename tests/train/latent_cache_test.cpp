#include <gtest/gtest.h>

#include "nn/kv_cache.h"
#include "train/rig.h"

namespace bevatron::test {
namespace {

TEST(LatentCache, HoldsOnlyLatentsAndTakesATextInAnyPieces) {
  constexpr int64_t kCapacity = 4096;
  TrainConfig config = small_llama();
  ModelSpec& model = config.model;
  model.kv_groups = model.heads;
  model.qkv_bias = true;
  model.latent =
      LatentShape{.key_value_rank = 9, .plain_size = 4, .rotary_size = 4, .value_size = 5};
  Mesh mesh;
  Rig rig(config, mesh);
  const TextSource source(config);
  rig.step(source);
  const Microbatch text = load_microbatches(source, {}).front();
  const Tensor whole = rig.model.whole().logits(text);

  const int64_t before = rig.backend.memory_use().in_use;
  KvCache cache(rig.backend, kCapacity);
  for (const size_t piece : {3, 1, 4, 1, 1}) {
    const auto tokens = std::span(text.tokens).subspan(cache.length(), piece);
    const Tensor logits = rig.model.whole().next_logits(tokens, cache);
    for (int64_t id = 0; id < model.vocab_size; ++id)
      EXPECT_NEAR(logits.data<float>()[id], whole.data<float>(cache.length() - 1)[id], 1e-5);
  }
  const int64_t numbers = (rig.backend.memory_use().in_use - before) / size_of(DType::f32);
  EXPECT_EQ(numbers / kCapacity, model.layers * (9 + 4));
}

}  // namespace
}  // namespace bevatron::test
