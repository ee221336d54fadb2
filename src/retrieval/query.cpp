#include "retrieval/query.h"

#include <algorithm>

#include "base/numbers.h"
#include "data/order/part_files.h"
#include "retrieval/neighbour_set.h"
#include "retrieval/progress.h"
#include "retrieval/recall.h"

namespace bevatron::retrieval {
namespace {

constexpr int64_t kChunksPerSearch = 2048;

/// The work for one part of the data.
class PartQuery {
 public:
  PartQuery(const QueryConfig& config, Retriever& retriever, const ForbiddenText& forbidden,
            const BatchSource& source, Part part, int64_t samples, const Log& log)
      : retriever_(retriever),
        forbidden_(forbidden),
        source_(source),
        part_(part),
        samples_(samples),
        log_(log),
        set_(open_set(config)),
        progress_(log, fmt::format("{} neighbours", part_name(part)),
                  samples * set_.chunks_per_sample, "chunks") {}

  void run() {
    for (int64_t first = 0; first < samples_; first += set_.samples_per_block) {
      const int64_t count = std::min(set_.samples_per_block, samples_ - first);
      if (is_stored(first, count)) {
        progress_.skip(count * set_.chunks_per_sample);
        continue;
      }
      set_.write_block(first, search_block(first, count));
      set_.samples = first + count;
      set_.write_description();
    }
    set_.samples = std::max(set_.samples, samples_);
    set_.write_description();
    progress_.finish();
    if (short_chunks_ == 0) return;
    log_.warn(
        "{} chunks have fewer than {} neighbours outside their sample's documents and the held-out "
        "text; raise --retro-query-num-neighbors-query or --retro-query-nprobe, or use more "
        "documents",
        format_count(short_chunks_), set_.width);
  }

 private:
  NeighbourSet open_set(const QueryConfig& config) const {
    const Project& project = config.search.project;
    const int64_t chunks = config.data.seq_length / retriever_.chunk_length();
    NeighbourSet set{.folder = NeighbourSet::folder_for(project, part_, source_),
                     .database = retriever_.database().key(),
                     .search = retriever_.key(),
                     .order = describe_order(config.data, samples_),
                     .chunks_per_sample = chunks,
                     .width = config.width,
                     .samples_per_block = std::max<int64_t>(config.chunks_per_block / chunks, 1)};
    for (const NeighbourSet& earlier : NeighbourSet::list(project, part_)) {
      if (earlier.folder != set.folder) continue;
      if (earlier.search == set.search && earlier.width == set.width) {
        set.samples_per_block = earlier.samples_per_block;
        set.samples = earlier.samples;
        if (earlier.samples > samples_) set.order = earlier.order;
        return set;
      }
      if (!config.overwrite) {
        fail<UsageError>(
            "the neighbours in {} come from another search; give its index and search flags, or "
            "add --overwrite to replace them",
            set.folder.string());
      }
      log_.info("the neighbours in {} come from another search, and are replaced",
                set.folder.string());
    }
    std::filesystem::remove_all(set.folder);
    return set;
  }

  bool is_stored(int64_t first, int64_t count) const {
    if (!std::filesystem::exists(set_.block_file(first))) return false;
    const Tensor stored = set_.read_block(first).samples;
    if (stored.rows() < count) return false;
    for (int64_t row = 0; row < count; ++row) {
      if (*stored.data<int64_t>(row) != sample_checksum(source_.sample(first + row))) return false;
    }
    return true;
  }

  NeighbourBlock search_block(int64_t first, int64_t count) {
    const NeighbourBlock block{
        Tensor::on_host(DType::i64, {count}),
        Tensor::on_host(DType::i64, {count, set_.chunks_per_sample * set_.width})};
    std::ranges::fill(block.ids.values<int64_t>(), -1);
    const int64_t step = ceil_div(kChunksPerSearch, set_.chunks_per_sample);
    for (int64_t row = 0; row < count; row += step) {
      const int64_t rows = std::min(step, count - row);
      search(first + row, block.samples.slice_rows(row, rows), block.ids.slice_rows(row, rows));
    }
    return block;
  }

  void search(int64_t first, const Tensor& checksums, const Tensor& ids) {
    std::vector<std::string> texts;
    std::vector<Exclusion> excluded;
    for (int64_t row = 0; row < checksums.rows(); ++row) {
      const Sample sample = source_.sample(first + row);
      *checksums.data<int64_t>(row) = sample_checksum(sample);
      retriever_.add_chunk_texts(sample.tokens, texts);
      excluded.push_back(forbidden_.for_sample(sample.origin));
    }
    const std::vector<Hits> found = retriever_.search(retriever_.embed(texts), set_.width);
    for (int64_t chunk = 0; chunk < std::ssize(found); ++chunk) {
      const Hits kept =
          retriever_.select(found[chunk], excluded[chunk / set_.chunks_per_sample], set_.width);
      std::ranges::transform(kept, ids.data<int64_t>() + chunk * set_.width, &Hit::id);
      short_chunks_ += std::ssize(kept) < set_.width ? 1 : 0;
    }
    progress_.advance(std::ssize(found));
  }

  Retriever& retriever_;
  const ForbiddenText& forbidden_;
  const BatchSource& source_;
  Part part_;
  int64_t samples_;
  const Log& log_;
  NeighbourSet set_;
  ProgressReport progress_;
  int64_t short_chunks_ = 0;
};

void report_recall(const QueryConfig& config, Retriever& retriever, const ForbiddenText& forbidden,
                   const BatchSource& source, int64_t samples, const Log& log) {
  if (config.search.index == kExactIndex || config.recall_queries == 0) return;
  const int64_t chunks = samples * (config.data.seq_length / retriever.chunk_length());
  const auto recall =
      measure_recall(config.search, retriever, forbidden, source,
                     {samples, std::min(config.recall_queries, chunks), config.width});
  if (!recall) return log.info("recall is not measured, since the embeddings have been deleted");
  log.info("recall against exact search, over {} chunks: {:.3f} at 1, {:.3f} at {}",
           format_count(recall->queries), recall->nearest, recall->all, config.width);
}

}  // namespace

void query_neighbours(const QueryConfig& config, const Tokenizer& tokenizer, Backend& backend,
                      const Log& log) {
  Retriever retriever(config.search, tokenizer, backend, prefixes_of(config.data));
  const FileLock lock = config.search.project.lock();
  if (config.chunk_length && config.chunk_length != retriever.chunk_length()) {
    fail<UsageError>("--retro-gpt-chunk-length is {}, but the database's is {}; leave the flag out",
                     *config.chunk_length, retriever.chunk_length());
  }
  if (config.data.seq_length % retriever.chunk_length() != 0) {
    fail<UsageError>("--seq-length {} is not a multiple of the database's chunk length, {}",
                     config.data.seq_length, retriever.chunk_length());
  }
  // Stored in this order, neighbours serve the cyclic loader on any number of ranks.
  PretrainingDataConfig unpermuted = config.data;
  unpermuted.order = {};
  const auto sources = open_pretraining_data(unpermuted, config.requested, log);
  const ForbiddenText forbidden(retriever.table(), config.data);
  bool measured = false;
  for (const Part part : {Part::train, Part::valid, Part::test}) {
    const auto& source = sources[static_cast<size_t>(part)];
    if (!source) continue;
    const int64_t samples = samples_in_reach(
        config.data.order, config.requested[static_cast<size_t>(part)], source->sample(0));
    // First, so that a poor index shows before the hours of searching.
    if (!std::exchange(measured, true))
      report_recall(config, retriever, forbidden, *source, samples, log);
    PartQuery(config, retriever, forbidden, *source, part, samples, log).run();
  }
}

}  // namespace bevatron::retrieval
