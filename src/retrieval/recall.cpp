#include "retrieval/recall.h"

#include <algorithm>

#include "retrieval/block_file.h"
#include "retrieval/embeddings.h"

namespace bevatron::retrieval {
namespace {

/// Equal vectors in different blocks may get distances that differ by rounding.
constexpr float kTieTolerance = 1e-5;

std::vector<Hits> search_exactly(const Embeddings& embeddings, int64_t chunks,
                                 const Tensor& queries, int64_t count, int threads) {
  std::vector<Hits> best(queries.rows());
  int64_t first = 0;
  embeddings.read_spread(0, chunks, [&](const Tensor& vectors) {
    VectorIndex index(std::string(kExactIndex), vectors.cols(), threads);
    index.add(vectors);
    const std::vector<Hits> found = index.search(queries, count);
    for (size_t query = 0; query < best.size(); ++query) {
      Hits& hits = best[query];
      for (const Hit& hit : found[query]) hits.push_back({first + hit.id, hit.distance});
      std::ranges::stable_sort(hits, {}, &Hit::distance);
      hits.resize(std::min(std::ssize(hits), count));
    }
    first += vectors.rows();
  });
  return best;
}

/// The share of the first `count` of `exact` that the first `count` of `found` make up for.
double overlap(const Hits& found, const Hits& exact, int64_t count) {
  count = std::min(count, std::ssize(exact));
  if (count == 0) return 1;
  const float limit = exact[count - 1].distance;
  int64_t right = 0;
  for (const Hit& hit : std::span(found).first(std::min(count, std::ssize(found)))) {
    const auto same = std::ranges::find(exact, hit.id, &Hit::id);
    right += same != exact.end() && same->distance <= limit + kTieTolerance * (1 + limit) ? 1 : 0;
  }
  return static_cast<double>(right) / static_cast<double>(count);
}

}  // namespace

std::optional<Recall> measure_recall(const SearchConfig& config, Retriever& retriever,
                                     const ForbiddenText& forbidden, const BatchSource& source,
                                     const RecallPlan& plan) {
  const ChunkTable& table = retriever.table();
  const Embeddings embeddings(config.project, retriever.database(), table.size());
  if (!embeddings.complete()) return std::nullopt;

  std::vector<std::string> texts;
  std::vector<Exclusion> excluded;
  for (int64_t query = 0; query < plan.queries; ++query) {
    const Sample sample = source.sample(spread(query, plan.queries, plan.samples));
    std::vector<std::string> chunks;
    retriever.add_chunk_texts(sample.tokens, chunks);
    texts.push_back(chunks[query % chunks.size()]);
    excluded.push_back(forbidden.for_sample(sample.origin));
  }
  const Tensor queries = retriever.embed(texts);
  const int64_t count = std::max(config.hits, plan.width);
  const std::vector<Hits> found = retriever.search(queries, count);
  const std::vector<Hits> exact =
      search_exactly(embeddings, table.size(), queries, count, config.threads);

  Recall recall{.queries = plan.queries};
  for (int64_t query = 0; query < plan.queries; ++query) {
    const Hits ours = retriever.select(found[query], excluded[query], count);
    const Hits right = retriever.select(exact[query], excluded[query], count);
    recall.nearest += overlap(ours, right, 1) / static_cast<double>(plan.queries);
    recall.all += overlap(ours, right, plan.width) / static_cast<double>(plan.queries);
  }
  return recall;
}

}  // namespace bevatron::retrieval
