#include "infer/generation.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "nn/kv_cache.h"

namespace bevatron {

int32_t sample_id(std::span<const float> logits, const Sampling& sampling, double unit) {
  if (!std::all_of(logits.begin(), logits.end(),
                   [](float logit) { return std::isfinite(logit); })) {
    fail("the model's output is not finite: its weights have diverged, or they overflow --fp16");
  }
  const auto best = std::max_element(logits.begin(), logits.end());
  if (sampling.temperature == 0) return static_cast<int32_t>(best - logits.begin());

  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  if (sampling.top_k > 0 || sampling.top_p < 1) {
    const int64_t kept =
        sampling.top_k > 0 ? std::min(sampling.top_k, std::ssize(ids)) : std::ssize(ids);
    std::partial_sort(ids.begin(), ids.begin() + kept, ids.end(), [&](int32_t a, int32_t b) {
      return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
    });
    ids.resize(kept);
  }
  std::vector<double> cumulative;
  cumulative.reserve(ids.size());
  double total = 0;
  for (const int32_t id : ids) {
    cumulative.push_back(total += std::exp((logits[id] - *best) / sampling.temperature));
  }
  const auto first_reaching = [&](double mass) {
    return std::lower_bound(cumulative.begin(), cumulative.end(), mass);
  };
  return ids[first_reaching(unit * *first_reaching(sampling.top_p * total)) - cumulative.begin()];
}

void generate(Model& model, Backend& backend, std::vector<int32_t> prompt,
              const Generation& generation, const std::function<void(int32_t)>& emit) {
  require(!prompt.empty() && std::ssize(prompt) <= generation.context,
          "generation needs a prompt that fits the context");
  std::vector<int32_t>& text = prompt;
  KvCache cache(backend, std::min(generation.context, std::ssize(text) + generation.max_tokens));
  const RandomKey key = RandomKey{generation.seed}.with("sampling");
  int64_t unread = std::ssize(text);
  for (int64_t count = 0; count < generation.max_tokens; ++count, unread = 1) {
    if (cache.length() + unread > cache.capacity()) {
      require(generation.tiles.empty(), "a text with images has outgrown the context");
      cache.clear();
      unread = (cache.capacity() + 1) / 2;
    } else if (model.whole().outdates_cache(cache.length(), cache.length() + unread)) {
      unread += cache.length();
      cache.clear();
    }
    Attachments attachments{.reading = generation.reading};
    if (cache.length() == 0) attachments.tiles = generation.tiles;
    const Tensor logits = backend.to_host(
        model.whole().next_logits(std::span(text).last(unread), cache, attachments));
    if (generation.on_logits) generation.on_logits(logits.values<float>());
    text.push_back(sample_id(logits.values<float>().first(generation.vocab_size),
                             generation.sampling, random_unit(key, count)));
    emit(text.back());
    if (generation.stops_at(text.back())) return;
  }
}

}  // namespace bevatron
