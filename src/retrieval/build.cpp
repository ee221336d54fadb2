#include "retrieval/build.h"

#include <algorithm>
#include <chrono>

#include "base/numbers.h"
#include "data/order/part_files.h"
#include "retrieval/embed/bert_embedder.h"
#include "retrieval/embeddings.h"
#include "retrieval/index/vector_index.h"
#include "retrieval/progress.h"
#include "tensor/host.h"

namespace bevatron::retrieval {
namespace {

constexpr auto kTimeBetweenSaves = std::chrono::minutes(10);

Database describe(const BuildConfig& config, const Tokenizer& tokenizer, const BertFolder* model) {
  Database database{.chunk_length = config.chunk_length,
                    .eod = tokenizer.eod(),
                    .tokenizer_fingerprint = fingerprint_of(tokenizer),
                    .embedder = config.embedder,
                    .chunks_per_block = config.chunks_per_block,
                    .sequences_per_block = config.sequences_per_block};
  if (model != nullptr) {
    database.embedder.size = model->config().hidden;
    database.model_fingerprint = fingerprint_of(*model);
  }
  for (const SequenceRange& range : PartFiles(config.data).ranges(Part::train)) {
    const uint64_t fingerprint = fingerprint_of(*range.dataset);
    // A second copy of a set would only double its hits.
    if (std::ranges::count(database.corpora, fingerprint, &Corpus::fingerprint) > 0) continue;
    database.corpora.push_back({range.dataset->prefix(), fingerprint, range.begin, range.end});
  }
  return database;
}

/// The description goes last, so that what a kill leaves is never taken for the new database's.
void delete_database(const Project& project) {
  for (const Path& part :
       {project.neighbours(), project.index("").parent_path(), project.embeddings(),
        project.term_weights(), project.chunks(), project.description()}) {
    std::filesystem::remove_all(part);
  }
}

/// Makes `database` the project's, if that has none or the same, or is to be overwritten.
void adopt(const Project& project, Database& database, bool overwrite) {
  if (std::filesystem::exists(project.description())) {
    const Database earlier = Database::read(project);
    if (const std::string flag = earlier.difference(database); flag.empty()) {
      database.chunks_per_block = earlier.chunks_per_block;
      database.sequences_per_block = earlier.sequences_per_block;
    } else if (overwrite) {
      delete_database(project);
    } else {
      fail(
          "{} holds a database with different {}; name another --retro-project-dir, or add "
          "--overwrite to delete it with its neighbours",
          project.root.string(), flag);
    }
  }
  database.write(project);
}

int64_t share_of(int64_t count, double share) {
  return std::max<int64_t>(std::llround(static_cast<double>(count) * share), 1);
}

void train_index(VectorIndex& index, const Embeddings& embeddings, Shape sample, const Log& log) {
  log.info("training the index on {} chunks", format_count(sample.rows));
  const Tensor vectors = Tensor::on_host(DType::f32, sample);
  int64_t filled = 0;
  embeddings.read_spread(0, sample.rows, [&](const Tensor& some) {
    copy_on_host(some, vectors.slice_rows(filled, some.rows()));
    filled += some.rows();
  });
  index.train(vectors);
}

void fill_index(VectorIndex& index, const Embeddings& embeddings, const Path& path,
                const IndexSource& source, const Log& log) {
  ProgressReport progress(log, "indexing", source.vectors, "chunks");
  progress.skip(index.size());
  auto saved = std::chrono::steady_clock::now();
  embeddings.read_spread(index.size(), source.vectors, [&](const Tensor& vectors) {
    index.add(vectors);
    progress.advance(vectors.rows());
    if (index.size() == source.vectors ||
        std::chrono::steady_clock::now() - saved > kTimeBetweenSaves) {
      index.save(path, source);
      saved = std::chrono::steady_clock::now();
    }
  });
  progress.finish();
}

}  // namespace

void build_database(const BuildConfig& config, const Tokenizer& tokenizer, Backend& backend,
                    const Log& log) {
  // Whatever can be wrong with the flags shows before anything is written.
  const Project& project = config.project;
  std::optional<BertFolder> model;
  std::unique_ptr<Embedder> embedder;
  if (!config.embedder.folder.empty()) {
    model.emplace(config.embedder.folder, config.embedder.pooling);
    embedder = make_bert_embedder(*model, config.embedder.max_length, backend);
  }
  Database database = describe(config, tokenizer, model ? &*model : nullptr);
  const int64_t vector_size = database.embedder.size;
  VectorIndex index(config.index, vector_size, config.threads);

  const FileLock lock = project.lock();
  adopt(project, database, config.overwrite);
  build_chunk_table(project, database, tokenizer, config.data.vocab_size, log);
  const ChunkTable table(project, database, config.data.vocab_size);
  log.info("database: {} chunks of up to {} tokens", format_count(table.size()),
           database.chunk_length);
  if (config.last_stage == BuildStage::chunks) return;
  if (!model) {
    build_term_weights(project, database, table, tokenizer);
    embedder = open_embedder(project, database, {}, backend);
  }

  const int64_t sample =
      share_of(std::min(config.training_chunks, table.size()), config.training_share);
  const IndexSource source{database.key(), index.needs_training() ? sample : 0,
                           share_of(table.size(), config.indexed_share)};
  const Path path = project.index(config.index);
  if (std::filesystem::exists(path) && index.load(path) != source) {
    if (!config.overwrite) {
      fail<UsageError>(
          "{} was trained on or holds other chunks; give the --retro-index-ntrain and load "
          "fractions that it had, or add --overwrite to make it again",
          path.string());
    }
    log.info("{} was trained on or holds other chunks, and is made again", path.string());
    index = VectorIndex(config.index, vector_size, config.threads);
  }
  if (index.size() < source.vectors) {
    const Embeddings embeddings(project, database, table.size());
    embeddings.fill(table, tokenizer, *embedder, log);
    if (index.needs_training()) {
      train_index(index, embeddings, {sample, vector_size}, log);
      index.save(path, source);
    }
    if (config.last_stage == BuildStage::trained_index) return;
    fill_index(index, embeddings, path, source, log);
  }
  log.info("index: {} chunks in {}, {}", format_count(index.size()), path.string(),
           format_bytes(static_cast<double>(std::filesystem::file_size(path))));
}

}  // namespace bevatron::retrieval
