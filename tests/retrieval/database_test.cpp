#include <random>

#include "retrieval/block_file.h"
#include "retrieval/project_fixture.h"
#include "retrieval/recall.h"

namespace bevatron::retrieval {
namespace {

using test::contents_of;
using test::error_of;
using test::mentions;
using Building = ProjectTest;

TEST_F(Building, CutsTheTrainingDocumentsIntoChunksWithContinuations) {
  write_corpus({numbered_document(0, 8), {}, numbered_document(2, 6), numbered_document(3, 5)});
  data.split = {3, 1, 0};
  build();
  Retriever retriever(search, *tokenizer, backend);
  EXPECT_EQ(retriever.table().size(), 4);  // No chunk of an end token, and none of document 3.

  const auto nearest = [&](const Ids& query) { return retriever.retrieve(query, 1, 2)[0]; };
  EXPECT_EQ(nearest({1, 2}).tokens, (Ids{0, 1, 2, 3, 4, 5, 6, 7}));
  EXPECT_EQ(nearest({6, 7}).tokens, (Ids{4, 5, 6, 7, 200, 201, 202, 203}));
  EXPECT_EQ(nearest({kEod, 205}).tokens, (Ids{204, 205, kEod, kEod, 0, 1, 2, 3}));
  EXPECT_EQ(nearest({201}).document, 2);
  EXPECT_NEAR(nearest({0, 1, 2, 3}).distance, 0, 1e-6);

  const Passage lacking = retriever.retrieve(Ids{1}, 5, 1).back();
  EXPECT_EQ(lacking.chunk, -1);
  EXPECT_EQ(lacking.tokens, Ids(kChunk, kEod));
}

TEST_F(Building, MakesOnlyWhatIsMissingAndEndsWithTheSameIndex) {
  write_corpus(numbered_documents(40));
  build();
  const Path index = search.project.index("Flat");
  const std::string whole = contents_of(index);
  std::filesystem::remove(index);
  std::filesystem::remove(block_path(search.project.embeddings(), 50));
  EXPECT_TRUE(mentions(error_of([&] { query(); }), {"no complete Flat index", "retro build"}));

  build_config.chunks_per_block = 11;
  recorded.info.clear();
  build();
  EXPECT_TRUE(mentions(recorded.info, {"embedding: 50 chunks", "were done"}));
  EXPECT_TRUE(contents_of(index) == whole);
}

TEST_F(Building, GoesOnFromATrainedIndexAndCanLeaveChunksOut) {
  write_corpus(numbered_documents(40));
  search.index = "IVF2,Flat";
  build_config.indexed_share = 0.5;
  build_config.last_stage = BuildStage::trained_index;
  build();
  EXPECT_TRUE(mentions(error_of([&] { query(); }), {"no complete IVF2,Flat index"}));
  build_config.last_stage = BuildStage::full_index;
  recorded.info.clear();
  build();
  EXPECT_FALSE(mentions(recorded.info, {"training the index"}));

  Retriever retriever(search, *tokenizer, backend);
  const int64_t chunks = retriever.table().size();
  int64_t found = 0;
  for (int64_t id = 0; id < chunks; ++id) {
    const Ids tokens = retriever.table().tokens(retriever.table().at(id));
    found += retriever.retrieve(tokens, 1, 1)[0].chunk == id ? 1 : 0;
  }
  EXPECT_EQ(found, (chunks + 1) / 2);
}

TEST_F(Building, RefusesToMixDatabases) {
  write_corpus(numbered_documents(10));
  build();
  const auto problem = [&] { return error_of([&] { build(); }); };
  build_config.chunk_length = 5;
  EXPECT_TRUE(mentions(problem(), {"different --retro-gpt-chunk-length", "delete"}));
  build_config.chunk_length = kChunk;
  data.split = {1, 1, 0};
  EXPECT_TRUE(mentions(problem(), {"different --split"}));
  write_corpus(numbered_documents(11));
  EXPECT_TRUE(mentions(problem(), {"different data"}));

  const FileLock held = search.project.lock();
  EXPECT_TRUE(mentions(problem(), {"another `bevatron retro`"}));
}

TEST_F(Building, ExplainsAnIndexThatFaissCannotMake) {
  write_corpus(numbered_documents(10));
  search.index = "IVF";
  EXPECT_TRUE(mentions(error_of([&] { build(); }), {"--retro-index-str IVF", "such as Flat"}));
  search.index = "PCA16,NSG8";
  EXPECT_TRUE(mentions(error_of([&] { build(); }), {"in blocks", "HNSW"}));
  EXPECT_FALSE(std::filesystem::exists(search.project.root));
  search.index = "IVF1024,Flat";
  EXPECT_TRUE(mentions(error_of([&] { build(); }), {"1024", "smaller index"}));
}

TEST_F(Building, NoticesDamageNewerFormatsAndOtherTokenizers) {
  write_corpus(numbered_documents(10));
  build();
  const auto problem_with = [&](const Path& file, const std::function<void(std::string&)>& change) {
    const std::string good = contents_of(file);
    std::string bad = good;
    change(bad);
    write_file_atomically(file, bad);
    const std::string text = error_of([&] { Retriever(search, *tokenizer, backend); });
    write_file_atomically(file, good);
    return text;
  };
  const auto next_version = [](std::string& text) {
    text[text.find('1', text.find("format_version"))] = '2';
  };
  const Project& project = search.project;
  EXPECT_TRUE(mentions(problem_with(project.index("Flat"), [](std::string& s) { s[100] ^= 1; }),
                       {"Flat.faiss is damaged", "checksum"}));
  EXPECT_TRUE(mentions(problem_with(project.chunks(), [](std::string& s) { s.pop_back(); }),
                       {"chunks.safetensors is damaged"}));
  EXPECT_TRUE(mentions(problem_with(project.chunks(), next_version), {"format version 2"}));
  EXPECT_TRUE(mentions(problem_with(project.description(), next_version), {"format version 2"}));

  const auto other = make_tokenizer({.kind = TokenizerKind::null, .null_vocab_size = kEod + 1});
  EXPECT_TRUE(mentions(error_of([&] { Retriever(search, *other, backend); }), {"tokenizer"}));
}

TEST_F(Building, RecallIsFullForExactSearchAndRisesWithTheEffort) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<Ids> documents(200, Ids(24));
  for (Ids& document : documents) {
    for (int32_t& id : document) id = static_cast<int32_t>(random() % 60);
  }
  write_corpus(documents);
  build_config.embedder.size = 32;
  const auto source = std::move(open_pretraining_data(data, requested, {})[0]);
  const auto recall = [&](const std::string& index, int64_t cells, int64_t breadth) {
    search = {search.project, {}, index, cells, breadth, 12, 1};
    build();
    Retriever retriever(search, *tokenizer, backend);
    const ForbiddenText forbidden(retriever.table(), data);
    return measure_recall(search, retriever, forbidden, *source, {40, 120, 5})->all;
  };
  EXPECT_NEAR(recall("Flat", 1, 1), 1, 1e-9);
  EXPECT_NEAR(recall("IVF16,Flat", 16, 1), 1, 1e-9);
  EXPECT_LT(recall("IVF16,Flat", 1, 1), recall("IVF16,Flat", 4, 1) - 0.1);
  EXPECT_LT(recall("HNSW4", 1, 1), recall("HNSW4", 1, 256) - 0.1);
  // A transform and a graph over the cells, as in Megatron's indices.
  EXPECT_LT(recall("PCAR16,IVF16_HNSW4,SQ8", 1, 32), recall("PCAR16,IVF16_HNSW4,SQ8", 16, 32));
}

}  // namespace
}  // namespace bevatron::retrieval
