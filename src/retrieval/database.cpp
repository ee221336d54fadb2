#include "retrieval/database.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <numeric>

#include "checkpoint/json_fields.h"
#include "checkpoint/native/checksum.h"
#include "retrieval/block_file.h"
#include "retrieval/embed/bert_embedder.h"
#include "retrieval/embed/lexical_embedder.h"

namespace bevatron::retrieval {
namespace {

constexpr int64_t kSampledPieces = 256;
constexpr int64_t kPieceBytes = 64 << 10;

RandomKey with_file(RandomKey key, const Path& path) {
  const File file = File::open_for_reading(path);
  const int64_t size = file.size();
  std::vector<std::byte> piece(std::min(kPieceBytes, size));
  const int64_t pieces = std::min(kSampledPieces, size / kPieceBytes + 2);
  for (int64_t number = 0; number < pieces; ++number) {
    file.read_at(spread(number, pieces - 1, size - std::ssize(piece)), piece);
    key = key.with(checksum_of(piece));
  }
  return key.with(size);
}

/// A fingerprint for each flag that a database depends on.
std::vector<std::pair<std::string_view, uint64_t>> ingredients(const Database& database) {
  RandomKey contents;
  RandomKey shares;
  for (const Corpus& corpus : database.corpora) {
    contents = contents.with(corpus.fingerprint);
    shares = shares.with(corpus.begin).with(corpus.end);
  }
  const EmbedderConfig& embedder = database.embedder;
  const bool lexical = embedder.folder.empty();
  return {{"data (--data-path)", contents.value},
          {"--split", shares.value},
          {"--retro-gpt-chunk-length", database.chunk_length},
          {"tokenizer", database.tokenizer_fingerprint},
          {"--retro-embedder", database.model_fingerprint},
          {"--retro-lexical-size", embedder.size},
          {"--retro-bert-pooling", lexical ? 0 : static_cast<int>(embedder.pooling)},
          {"--retro-bert-max-chunk-length", lexical ? 0 : embedder.max_length}};
}

}  // namespace

Database Database::read(const Project& project) {
  if (!std::filesystem::exists(project.description())) {
    const bool is_megatrons = std::filesystem::exists(project.root / "db");
    fail("{0} holds no retrieval database{1}; run `bevatron retro build --retro-project-dir {0}`",
         project.root.string(),
         is_megatrons ? " but Megatron's, whose HDF5 files are not read" : "");
  }
  const JsonField file = JsonField::read(project.description());
  check_format_version(project.description(), file["format_version"].as<int64_t>());
  const JsonField embedder = file["embedder"];
  const auto model = embedder["model"].as<std::string>();
  Database database{
      .chunk_length = file["chunk_length"].integer_in(1, kMaxSetting),
      .eod = static_cast<int32_t>(file["eod"].integer_in(0, INT32_MAX)),
      .tokenizer_fingerprint = file["tokenizer_fingerprint"].as<uint64_t>(),
      .embedder = {.folder = model.empty() ? Path() : project.root / model,
                   .pooling = static_cast<Pooling>(embedder["pooling"].integer_in(0, 3)),
                   .max_length = embedder["max_length"].integer_in(3, kMaxSetting),
                   .size = embedder["size"].integer_in(1, kMaxSetting)},
      .model_fingerprint = embedder["fingerprint"].as<uint64_t>(),
      .chunks_per_block = file["chunks_per_block"].integer_in(1, kMaxSetting),
      .sequences_per_block = file["sequences_per_block"].integer_in(1, kMaxSetting)};
  for (const JsonField& corpus : file["corpora"].items()) {
    database.corpora.push_back({project.root / corpus["prefix"].as<std::string>(),
                                corpus["fingerprint"].as<uint64_t>(), corpus["begin"].as<int64_t>(),
                                corpus["end"].as<int64_t>()});
  }
  return database;
}

void Database::write(const Project& project) const {
  std::vector<OrderedJson> listed;
  listed.reserve(corpora.size());
  for (const Corpus& corpus : corpora) {
    listed.push_back({{"prefix", project.portable(corpus.prefix).string()},
                      {"fingerprint", corpus.fingerprint},
                      {"begin", corpus.begin},
                      {"end", corpus.end}});
  }
  const Path model = embedder.folder.empty() ? Path() : project.portable(embedder.folder);
  const OrderedJson json{{"format_version", kFormatVersion},
                         {"corpora", listed},
                         {"chunk_length", chunk_length},
                         {"eod", eod},
                         {"tokenizer_fingerprint", tokenizer_fingerprint},
                         {"embedder",
                          {{"model", model.string()},
                           {"fingerprint", model_fingerprint},
                           {"pooling", static_cast<int>(embedder.pooling)},
                           {"max_length", embedder.max_length},
                           {"size", embedder.size}}},
                         {"chunks_per_block", chunks_per_block},
                         {"sequences_per_block", sequences_per_block}};
  write_file_atomically(project.description(), json_text(json, JsonSpacing::lines) + "\n");
}

std::string Database::difference(const Database& other) const {
  const auto own = ingredients(*this);
  const auto differing = std::ranges::mismatch(own, ingredients(other)).in1;
  return differing == own.end() ? "" : std::string(differing->first);
}

uint64_t Database::key() const {
  RandomKey key;
  for (const auto& [flag, value] : ingredients(*this)) key = key.with(value);
  return key.value;
}

uint64_t fingerprint_of(const IndexedDataset& dataset) {
  return with_file(with_file({}, dataset.index().path()), Path(dataset.prefix()) += ".bin").value;
}

uint64_t fingerprint_of(const BertFolder& model) {
  return with_file({}, model.weights_file()).value;
}

uint64_t fingerprint_of(const Tokenizer& tokenizer) {
  const int64_t size = tokenizer.vocab_size();
  std::vector<int32_t> ids(std::min<int64_t>(size, 1 << 16));
  for (int64_t at = 0; at < std::ssize(ids); ++at) {
    ids[at] = static_cast<int32_t>(spread(at, std::ssize(ids), size));
  }
  return RandomKey{checksum_of(tokenizer.decode(ids))}.with(tokenizer.eod()).value;
}

std::unique_ptr<Embedder> open_embedder(const Project& project, const Database& database,
                                        const Path& model_folder, Backend& backend) {
  const EmbedderConfig& config = database.embedder;
  if (model_folder == kLexical && !config.folder.empty()) {
    fail("--retro-embedder is lexical, but the database in {} was embedded by {}; leave it out",
         project.root.string(), config.folder.string());
  }
  if (config.folder.empty() && (model_folder.empty() || model_folder == kLexical)) {
    const Tensor table = map_table(project.term_weights(), database.key(), "weights", DType::f32,
                                   {TermCounts::kSlots});
    const std::span weights = table.values<float>();
    return std::make_unique<LexicalEmbedder>(config.size,
                                             std::vector(weights.begin(), weights.end()));
  }
  const BertFolder model(model_folder.empty() ? config.folder : model_folder, config.pooling);
  if (fingerprint_of(model) != database.model_fingerprint) {
    fail("the database in {} was not embedded by the model in {}; give --retro-embedder {}",
         project.root.string(), model.path().string(),
         config.folder.empty() ? "lexical" : "the model that it was built with");
  }
  return make_bert_embedder(model, config.max_length, backend);
}

std::string text_of(std::span<const int32_t> tokens, const Tokenizer& tokenizer) {
  std::string text;
  for (auto start = tokens.begin(); start != tokens.end();) {
    const auto end = std::find(start, tokens.end(), tokenizer.eod());
    text += tokenizer.decode({start, end});
    if (end == tokens.end()) break;
    text += ' ';
    start = end + 1;
  }
  return text;
}

}  // namespace bevatron::retrieval
