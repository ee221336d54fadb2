#include "retrieval/neighbour_sources.h"

#include <algorithm>
#include <mutex>

#include "base/numbers.h"
#include "data/order/index_cache.h"
#include "data/order/part_files.h"
#include "data/sources/data_survey.h"
#include "retrieval/block_file.h"
#include "retrieval/forbidden_text.h"
#include "retrieval/neighbour_set.h"
#include "retrieval/retriever.h"

namespace bevatron {
namespace {

using namespace retrieval;

constexpr int64_t kProbedSamples = 16;

/// Adds neighbours to the samples of another source.
class NeighbourSource : public BatchSource {
 public:
  /// `samples` is how many of the source's a run reads.
  NeighbourSource(std::unique_ptr<BatchSource> source, const NeighbourConfig& config,
                  int64_t samples)
      : config_(config), source_(std::move(source)), samples_(samples) {}

  Sample sample(int64_t number) const final {
    Sample sample = source_->sample(number);
    // Far away, since samples in file order share documents with those beside them.
    sample.neighbours.tokens =
        config_.shuffled ? neighbours(source_->sample((number + samples_ / 2) % samples_), sample)
                         : neighbours(sample, sample);
    const int64_t chunks = ceil_div(std::ssize(sample.tokens), config_.chunk_length);
    sample.neighbours.tokens.resize(chunks * tokens_per_chunk());
    return sample;
  }

 protected:
  /// Those of `sample`, for `reader` to read: [chunks, neighbours, neighbour length].
  virtual std::vector<int32_t> neighbours(const Sample& sample, const Sample& reader) const = 0;

  const NeighbourConfig& config() const { return config_; }
  int64_t tokens_per_chunk() const {
    return config_.neighbours * config_.retrieved_chunks * config_.chunk_length;
  }

 private:
  NeighbourConfig config_;
  std::unique_ptr<BatchSource> source_;
  int64_t samples_;
};

/// The sample's own tokens, drawn at random.
class MockNeighbours final : public NeighbourSource {
 public:
  using NeighbourSource::NeighbourSource;

 private:
  std::vector<int32_t> neighbours(const Sample& sample, const Sample& /*reader*/) const override {
    const RandomKey key = RandomKey{}.with("mock neighbours").with(sample_checksum(sample));
    const int64_t length = std::ssize(sample.tokens);
    std::vector<int32_t> tokens(ceil_div(length, config().chunk_length) * tokens_per_chunk());
    for (uint32_t at = 0; at < tokens.size(); ++at) {
      tokens[at] = sample.tokens[random_bits(key, at) % length];
    }
    return tokens;
  }
};

/// The ids that `set` holds for `sample`; absent if it has another sample in that place.
Tensor stored_ids(const NeighbourSet& set, const NeighbourBlock& block, const Sample& sample) {
  const int64_t row = sample.origin.row % set.samples_per_block;
  if (row >= block.samples.rows() || *block.samples.data<int64_t>(row) != sample_checksum(sample)) {
    return {};
  }
  return block.ids.slice_rows(row, 1).reshape({set.chunks_per_sample, set.width});
}

Exclusion exclusion_for(const ForbiddenText& forbidden, const Sample& sample,
                        const Sample& reader) {
  Exclusion own = forbidden.for_sample(sample.origin);
  if (&reader == &sample) return own;
  return [own, readers = forbidden.for_sample(reader.origin)](const Chunk& chunk) {
    return own(chunk) || readers(chunk);
  };
}

/// What the parts of a run share.
struct RunDatabase {
  RunDatabase(const Project& project, const Database& database, const PretrainingDataConfig& data)
      : table(project, database, data.vocab_size, prefixes_of(data)), forbidden(table, data) {}

  ChunkTable table;
  ForbiddenText forbidden;
};

/// The search may have been for a run that held out other text, so its hits are sifted again.
class StoredNeighbours final : public NeighbourSource {
 public:
  StoredNeighbours(std::unique_ptr<BatchSource> source, const NeighbourConfig& config,
                   int64_t samples, std::shared_ptr<const RunDatabase> database, NeighbourSet set)
      : NeighbourSource(std::move(source), config, samples),
        database_(std::move(database)),
        set_(std::move(set)) {}

 private:
  std::vector<int32_t> neighbours(const Sample& sample, const Sample& reader) const override {
    const int64_t row = sample.origin.row;
    const Tensor ids = row < set_.samples ? stored_ids(set_, block_of(row), sample) : Tensor();
    if (!ids) {
      fail(
          "{} has no neighbours for sample {}: they were made for {}; run `bevatron retro query` "
          "with this run's flags",
          set_.folder.string(), row, set_.order);
    }
    const ChunkTable& table = database_->table;
    const Exclusion excluded = exclusion_for(database_->forbidden, sample, reader);
    std::vector<int32_t> tokens;
    for (int64_t chunk = 0; chunk < ids.rows(); ++chunk) {
      std::vector<int64_t> kept;
      for (const int64_t id : std::span(ids.data<int64_t>(chunk), ids.cols())) {
        if (std::ssize(kept) == config().neighbours) break;
        if (id < -1 || id >= table.size()) fail_damaged(set_.block_file(row), "an id is no chunk");
        if (id >= 0 && !excluded(table.at(id))) kept.push_back(id);
      }
      kept.resize(config().neighbours, -1);
      for (const int64_t id : kept) {
        table.append_passage(id, config().retrieved_chunks, excluded, tokens);
      }
    }
    return tokens;
  }

  NeighbourBlock block_of(int64_t row) const {
    const std::scoped_lock lock(mutex_);
    if (row / set_.samples_per_block != block_number_) {
      block_ = set_.read_block(row);
      block_number_ = row / set_.samples_per_block;
    }
    return block_;
  }

  std::shared_ptr<const RunDatabase> database_;
  NeighbourSet set_;
  mutable std::mutex mutex_;
  mutable int64_t block_number_ = -1;
  mutable NeighbourBlock block_;
};

class LiveNeighbours final : public NeighbourSource {
 public:
  LiveNeighbours(WholePart& part, const NeighbourConfig& config,
                 std::unique_ptr<Tokenizer> tokenizer, Backend& backend,
                 const PretrainingDataConfig& data)
      : NeighbourSource(std::move(part.source), config, part.count),
        tokenizer_(std::move(tokenizer)),
        retriever_(config.search, *tokenizer_, backend, prefixes_of(data)),
        forbidden_(retriever_.table(), data) {}

  const Database& database() const { return retriever_.database(); }

 private:
  std::vector<int32_t> neighbours(const Sample& sample, const Sample& reader) const override {
    const int64_t count = config().neighbours;
    const Exclusion excluded = exclusion_for(forbidden_, sample, reader);
    std::vector<std::string> texts;
    retriever_.add_chunk_texts(sample.tokens, texts);
    std::vector<int32_t> tokens;
    for (const Hits& hits : retriever_.search(retriever_.embed(texts), count)) {
      Hits kept = retriever_.select(hits, excluded, count);
      kept.resize(count, {.id = -1});
      for (const Hit& hit : kept) {
        retriever_.table().append_passage(hit.id, config().retrieved_chunks, excluded, tokens);
      }
    }
    return tokens;
  }

  std::unique_ptr<Tokenizer> tokenizer_;
  mutable Retriever retriever_;
  ForbiddenText forbidden_;
};

void check_chunk_length(const NeighbourConfig& config, const Database& database) {
  if (config.chunk_length == database.chunk_length) return;
  fail(
      "the model's chunks have {} tokens, but those in {} have {}; give --retro-gpt-chunk-length "
      "{}",
      config.chunk_length, config.search.project.root.string(), database.chunk_length,
      database.chunk_length);
}

/// Compares a few samples from all over the run. Every other one is compared when it is read.
bool has_same_order(const NeighbourSet& set, const BatchSource& source, int64_t requested) {
  const int64_t count = std::min(requested, set.samples);
  bool compared = false;
  for (int64_t probe = 0; probe <= kProbedSamples && count > 0; ++probe) {
    const Sample sample = source.sample(spread(probe, kProbedSamples, count - 1));
    if (sample.origin.row >= set.samples) continue;
    if (!stored_ids(set, set.read_block(sample.origin.row), sample)) return false;
    compared = true;
  }
  return compared;
}

NeighbourSet find_set(const NeighbourConfig& config, const Database& database,
                      const PretrainingDataConfig& data, Part part, const BatchSource& source,
                      int64_t requested) {
  const Project& project = config.search.project;
  const int64_t needed = samples_in_reach(data.order, requested, source.sample(0));
  const std::vector<NeighbourSet> sets = NeighbourSet::list(project, part);
  const auto set = std::ranges::find_if(sets, [&](const NeighbourSet& candidate) {
    return candidate.database == database.key() && has_same_order(candidate, source, requested);
  });
  std::string fault;
  if (sets.empty()) {
    fault = "have not been searched for";
  } else if (set == sets.end()) {
    fault = "were made for other data or another order: " + sets.front().order;
  } else if (set->samples < needed && config.verify_count) {
    fault = fmt::format("cover only {} samples", format_count(set->samples));
  } else if (set->width < config.neighbours) {
    fail(
        "--retro-num-neighbors is {0}, but {1} keeps {2} for a chunk; run `bevatron retro query` "
        "with --retro-query-num-neighbors-save {0}",
        config.neighbours, set->folder.string(), set->width);
  } else {
    return *set;
  }
  fail("the {} neighbours in {} {}. This run reads {}; run `bevatron retro query` with its flags",
       part_name(part), project.root.string(), fault, describe_order(data, needed));
}

class TextWithNeighbours final : public DataSource {
 public:
  TextWithNeighbours(std::shared_ptr<const DataSource> text, TextFiles files,
                     NeighbourConfig config)
      : text_(std::move(text)), files_(std::move(files)), config_(std::move(config)) {}

  OpenParts open(const DataSettings& settings, const PerPart<int64_t>& requested,
                 const Log& log) const override {
    OpenParts parts = text_->open(settings, requested, log);
    attach_stored_neighbours(parts, config_, {settings, files_}, requested, log);
    return parts;
  }

  /// None are stored for this order; see attach_live_neighbours.
  WholePart open_whole(const DataSettings& settings, Part part, const Log& log) const override {
    return text_->open_whole(settings, part, log);
  }

  void survey(DataSurvey& survey) const override { text_->survey(survey); }
  void check_present(const PerPart<int64_t>& requested) const override {
    text_->check_present(requested);
  }

  /// Each set of stored neighbours comes from one search, so its first sample tells it from others.
  std::vector<DataFact> facts_of(const OpenParts& parts) const override {
    RandomKey digest;
    for (const auto& part : parts) {
      if (!part) continue;
      const std::vector<int32_t> tokens = part->sample(0).neighbours.tokens;
      digest = digest.with(fingerprint(std::as_bytes(std::span(tokens))));
    }
    return {digest_fact("the neighbours", digest.value, config_.search.project.root)};
  }

 private:
  std::shared_ptr<const DataSource> text_;
  TextFiles files_;
  NeighbourConfig config_;
};

}  // namespace

std::shared_ptr<const DataSource> with_stored_neighbours(std::shared_ptr<const DataSource> text,
                                                         TextFiles files, NeighbourConfig config) {
  return std::make_shared<TextWithNeighbours>(std::move(text), std::move(files), std::move(config));
}

void attach_stored_neighbours(OpenParts& sources, const NeighbourConfig& config,
                              const PretrainingDataConfig& data, const PerPart<int64_t>& requested,
                              const Log& log) {
  std::optional<Database> database;
  std::shared_ptr<const RunDatabase> shared;
  if (!config.mock) {
    database = Database::read(config.search.project);
    check_chunk_length(config, *database);
    shared = std::make_shared<RunDatabase>(config.search.project, *database, data);
    if (database->eod != data.eod) {
      fail("the database in {} ends documents with token {}, but this tokenizer with {}",
           config.search.project.root.string(), database->eod, data.eod);
    }
  }
  for (const Part part : {Part::train, Part::valid, Part::test}) {
    std::unique_ptr<BatchSource>& source = sources[static_cast<size_t>(part)];
    const int64_t count = requested[static_cast<size_t>(part)];
    if (!source) continue;
    if (config.mock) {
      source = std::make_unique<MockNeighbours>(std::move(source), config, count);
      continue;
    }
    NeighbourSet set = find_set(config, *database, data, part, *source, count);
    log.info("{} neighbours: {}{}", part_name(part), set.folder.string(),
             config.shuffled ? ", shuffled among the samples" : "");
    source = std::make_unique<StoredNeighbours>(std::move(source), config, count, shared,
                                                std::move(set));
  }
}

void attach_live_neighbours(WholePart& part, const NeighbourConfig& config,
                            const PretrainingDataConfig& data, std::unique_ptr<Tokenizer> tokenizer,
                            Backend& backend) {
  if (config.mock) {
    part.source = std::make_unique<MockNeighbours>(std::move(part.source), config, part.count);
    return;
  }
  auto source = std::make_unique<LiveNeighbours>(part, config, std::move(tokenizer), backend, data);
  check_chunk_length(config, source->database());
  part.source = std::move(source);
}

}  // namespace bevatron
