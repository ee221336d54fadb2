#include "retrieval/embeddings.h"

#include <algorithm>

#include "retrieval/block_file.h"
#include "retrieval/embed/lexical_embedder.h"
#include "retrieval/progress.h"

namespace bevatron::retrieval {
namespace {

constexpr int64_t kTextsPerCall = 512;
constexpr int64_t kVectorsPerRead = 16384;
/// More would fill the table of counts with noise.
constexpr int64_t kCountedChunks = 100'000;

std::string chunk_text(const ChunkTable& table, int64_t id, const Tokenizer& tokenizer) {
  return text_of(table.tokens(table.at(id)), tokenizer);
}

}  // namespace

int64_t Embeddings::block_rows(int64_t first) const {
  return std::min(database_.chunks_per_block, chunks_ - first);
}

bool Embeddings::complete() const {
  for (int64_t first = 0; first < chunks_; first += block_rows(first)) {
    if (!std::filesystem::exists(block_path(project_.embeddings(), first))) return false;
  }
  return true;
}

void Embeddings::fill(const ChunkTable& table, const Tokenizer& tokenizer, Embedder& embedder,
                      const Log& log) const {
  ProgressReport progress(log, "embedding", chunks_, "chunks");
  for (int64_t first = 0; first < chunks_; first += block_rows(first)) {
    const Path path = block_path(project_.embeddings(), first);
    const int64_t rows = block_rows(first);
    if (std::filesystem::exists(path)) {
      progress.skip(rows);
      continue;
    }
    BlockWriter writer(path, database_.key(),
                       {{"embeddings", DType::f32, {rows, database_.embedder.size}}});
    for (int64_t id = first; id < first + rows;) {
      std::vector<std::string> texts(std::min(kTextsPerCall, first + rows - id));
      for (std::string& text : texts) text = chunk_text(table, id++, tokenizer);
      const Tensor vectors = embedder.embed(texts);
      if (!std::ranges::all_of(vectors.values<float>(), [](float x) { return std::isfinite(x); })) {
        fail("the model in {} gives values that are not finite; its weights may be damaged",
             database_.embedder.folder.string());
      }
      writer.append(vectors);
      progress.advance(vectors.rows());
    }
    writer.commit();
  }
  progress.finish();
}

void Embeddings::read_spread(int64_t first, int64_t count,
                             const std::function<void(const Tensor&)>& sink) const {
  const int64_t size = database_.embedder.size;
  const Tensor buffer = Tensor::on_host(DType::f32, {std::min(kVectorsPerRead, count), size});
  Tensor block;
  int64_t block_first = -1;
  for (int64_t number = first; number < count;) {
    const Tensor vectors = buffer.slice_rows(0, std::min(buffer.rows(), count - number));
    for (int64_t row = 0; row < vectors.rows(); ++row) {
      const int64_t id = spread(number++, count, chunks_);
      if (const int64_t start = id - id % database_.chunks_per_block; start != block_first) {
        block_first = start;
        block = map_table(block_path(project_.embeddings(), start), database_.key(), "embeddings",
                          DType::f32, {block_rows(start), size});
      }
      std::copy_n(block.data<float>(id - block_first), size, vectors.data<float>(row));
    }
    sink(vectors);
  }
}

void build_term_weights(const Project& project, const Database& database, const ChunkTable& table,
                        const Tokenizer& tokenizer) {
  if (std::filesystem::exists(project.term_weights())) return;
  TermCounts counts;
  const int64_t sampled = std::min(kCountedChunks, table.size());
  for (int64_t number = 0; number < sampled; ++number) {
    counts.add(chunk_text(table, spread(number, sampled, table.size()), tokenizer));
  }
  const std::vector<float> weights = counts.weights();
  BlockWriter writer(project.term_weights(), database.key(),
                     {{"weights", DType::f32, {TermCounts::kSlots}}});
  writer.append(Tensor::borrow(std::span(weights)));
  writer.commit();
}

}  // namespace bevatron::retrieval
