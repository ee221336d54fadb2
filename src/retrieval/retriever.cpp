#include "retrieval/retriever.h"

#include <algorithm>

#include "retrieval/block_file.h"

namespace bevatron {

using namespace retrieval;

Retriever::Retriever(const SearchConfig& config, const Tokenizer& tokenizer, Backend& backend,
                     std::span<const Path> other_prefixes)
    : config_(config),
      tokenizer_(tokenizer),
      database_(Database::read(config.project)),
      table_(config.project, database_, tokenizer.vocab_size(), other_prefixes),
      index_(config.index, database_.embedder.size, config.threads) {
  const std::string project = config.project.root.string();
  if (fingerprint_of(tokenizer) != database_.tokenizer_fingerprint) {
    fail("the database in {} was built with another tokenizer; build one with this tokenizer",
         project);
  }
  const Path path = config.project.index(config.index);
  if (std::filesystem::exists(path)) source_ = index_.load(path);
  if (source_.database != database_.key() || index_.size() != source_.vectors ||
      index_.size() > table_.size()) {
    fail(
        "{0} has no complete {1} index; run `bevatron retro build --retro-project-dir {0} "
        "--retro-index-str {1}`",
        project, config.index);
  }
  index_.set_effort(config.cells, config.breadth);
  embedder_ = open_embedder(config.project, database_, config.model_folder, backend);
}

uint64_t Retriever::key() const {
  const RandomKey key = RandomKey{database_.key()}.with(source_.vectors).with(config_.hits);
  if (config_.index == kExactIndex) return key.value;
  return key.with(config_.index)
      .with(source_.training_vectors)
      .with(config_.cells)
      .with(config_.breadth)
      .value;
}

void Retriever::add_chunk_texts(std::span<const int32_t> tokens,
                                std::vector<std::string>& texts) const {
  while (!tokens.empty()) {
    const size_t length = (tokens.size() - 1) % chunk_length() + 1;
    texts.push_back(text_of(tokens.first(length), tokenizer_));
    tokens = tokens.subspan(length);
  }
}

std::vector<Hits> Retriever::search(const Tensor& queries, int64_t at_least) const {
  std::vector<Hits> found = index_.search(queries, std::max(config_.hits, at_least));
  for (Hits& hits : found) {
    for (Hit& hit : hits) hit.id = spread(hit.id, source_.vectors, table_.size());
  }
  return found;
}

Hits Retriever::select(const Hits& hits, const Exclusion& excluded, int64_t count) const {
  Hits kept;
  for (auto hit = hits.begin(); hit != hits.end() && std::ssize(kept) < count; ++hit) {
    if (!excluded || !excluded(table_.at(hit->id))) kept.push_back(*hit);
  }
  return kept;
}

std::vector<Passage> Retriever::retrieve(std::span<const int32_t> query, int64_t count,
                                         int64_t retrieved_chunks) {
  const std::array texts{text_of(query, tokenizer_)};
  std::vector<Passage> passages;
  for (const Hit& hit : select(search(embed(texts), count)[0], {}, count)) {
    const Chunk chunk = table_.at(hit.id);
    passages.push_back(
        {{}, hit.id, table_.corpus_of(chunk), table_.document_of(chunk), hit.distance});
    table_.append_passage(hit.id, retrieved_chunks, {}, passages.back().tokens);
  }
  passages.resize(count, {std::vector(retrieved_chunks * chunk_length(), database_.eod)});
  return passages;
}

}  // namespace bevatron
