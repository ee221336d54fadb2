#include <map>
#include <set>

#include "retrieval/neighbour_set.h"
#include "retrieval/project_fixture.h"

namespace bevatron::retrieval {
namespace {

using test::error_of;
using test::mentions;

std::set<int32_t> documents_in(const Ids& tokens) {
  std::set<int32_t> documents;
  for (const int32_t id : tokens) {
    if (id != kEod) documents.insert(id / 100);
  }
  return documents;
}

class NeighbourSearch : public ProjectTest {
 protected:
  void prepare(const std::vector<Ids>& documents, bool halved = false) {
    write_corpus(documents, halved);
    build();
    query();
  }

  static int32_t last_retrieved(const BatchSource& source, int64_t samples) {
    std::set<int32_t> retrieved;
    for (int64_t number = 0; number < samples; ++number) {
      retrieved.merge(documents_in(source.sample(number).neighbours.tokens));
    }
    return retrieved.empty() ? INT32_MAX : *retrieved.rbegin();
  }

  /// In a corpus of numbered documents, a chunk's nearest are all from its own.
  static void expect_no_own_documents(const BatchSource& source, int64_t samples) {
    for (int64_t number = 0; number < samples; ++number) {
      const Sample sample = source.sample(number);
      const std::set<int32_t> retrieved = documents_in(sample.neighbours.tokens);
      EXPECT_FALSE(retrieved.empty());
      for (const Ids& own : {sample.tokens, sample.labels}) {
        for (const int32_t document : documents_in(own)) {
          EXPECT_FALSE(retrieved.contains(document)) << "sample " << number;
        }
      }
    }
  }
};

TEST_F(NeighbourSearch, NeverGivesASampleItsOwnDocuments) {
  requested[0] = 150;
  neighbours.retrieved_chunks = 3;
  prepare(numbered_documents(12));
  expect_no_own_documents(*open(), 150);
}

TEST_F(NeighbourSearch, ExcludesWholeDocumentsOfSeveralSequences) {
  prepare(numbered_documents(30), true);
  expect_no_own_documents(*open(), 40);
}

TEST_F(NeighbourSearch, ExcludesAcrossABlendAndItsCopies) {
  const std::vector<Ids> all = numbered_documents(40);
  write_corpus({all.begin() + 20, all.end()}, false, "second");
  write_corpus({all.begin() + 20, all.end()}, false, "copy");
  data.blend = {{folder / "corpus", folder / "second", folder / "copy"}, {1, 1, 1}};
  prepare({all.begin(), all.begin() + 20});
  expect_no_own_documents(*open(), 40);
}

TEST_F(NeighbourSearch, FindsTheSameTextInAnotherDocumentAndHowItGoesOn) {
  // With its end token each document fills a sample, whose chunks are then the database's.
  std::vector<Ids> documents(60);
  for (int32_t d = 0; d < 60; ++d) {
    documents[d] = numbered_document(d % 30, 11);
    documents[d].back() += d / 30;  // So that neither is a copy of the other.
  }
  data.split = {3, 1, 0};
  requested = {40, 10, 0};
  prepare(documents);
  const auto valid = open(Part::valid);
  for (int64_t number = 0; number < 10; ++number) {
    const Sample sample = valid->sample(number);
    ASSERT_EQ(sample.neighbours.tokens.size(), 3 * 2 * 8);
    for (const int chunk : {0, 1}) {
      const auto first = sample.neighbours.tokens.begin() + chunk * 2 * 8;
      const auto own = sample.tokens.begin() + chunk * kChunk;
      const int shared = chunk == 0 ? 8 : 6;
      EXPECT_EQ(Ids(first, first + shared), Ids(own, own + shared));
    }
  }
  neighbours.shuffled = true;
  EXPECT_EQ(open(Part::valid)->sample(1).neighbours.tokens, valid->sample(6).neighbours.tokens);
}

TEST_F(NeighbourSearch, LiveSearchExcludesTooAndServesAShortLastSample) {
  write_corpus(numbered_documents(12));
  build();
  WholePart part = open_whole_part(data, Part::train);
  neighbours.search = search;
  attach_live_neighbours(part, neighbours, data,
                         make_tokenizer({.kind = TokenizerKind::null, .null_vocab_size = kEod}),
                         backend);
  expect_no_own_documents(*part.source, part.count);
  const Sample last = part.source->sample(part.count - 1);
  ASSERT_EQ(last.tokens.size(), 6);
  EXPECT_EQ(last.neighbours.tokens.size(), 2 * 2 * 8);
}

TEST_F(NeighbourSearch, ServesTheCyclicLoaderOnAnyLayout) {
  data.order.cyclic = true;
  prepare(numbered_documents(30));
  std::map<Ids, Ids> seen;
  for (const LoaderOrder& order : {LoaderOrder{}, {true, true, 2, 3}, {true, false, 1, 2}}) {
    data.order = order;
    const auto source = open();
    for (int64_t number = 0; number < (order.cyclic ? 150 : 40); ++number) {
      const Sample sample = source->sample(number);
      Ids row = sample.tokens;
      row.push_back(sample.labels.back());
      EXPECT_EQ(seen.try_emplace(row, sample.neighbours.tokens).first->second,
                sample.neighbours.tokens);
    }
  }
  EXPECT_LT(seen.size(), 100);
}

TEST_F(NeighbourSearch, RefusesAnotherOrderOrALongerRun) {
  write_corpus(numbered_documents(60));
  EXPECT_TRUE(mentions(open_error(), {"no retrieval database", "retro build"}));
  build();
  EXPECT_TRUE(mentions(open_error(), {"have not been searched for", "retro query"}));
  query();

  data.seed = 7;
  EXPECT_TRUE(mentions(open_error(), {"another order", "--seed 1234", "--seed 7"}));
  data.seed = 1234;
  data.seq_length = 8;
  EXPECT_TRUE(mentions(open_error(), {"another order", "--seq-length 12", "--seq-length 8"}));
  data.seq_length = 12;
  data.order.cyclic = true;
  EXPECT_TRUE(mentions(open_error(), {"--dataloader-type cyclic"}));
  data.order.cyclic = false;
  requested[0] = 400;  // More epochs, which are shuffled together.
  EXPECT_TRUE(mentions(open_error(), {"another order"}));

  requested[0] = 45;
  EXPECT_TRUE(mentions(open_error(), {"cover only 40 samples"}));
  neighbours.verify_count = false;
  const auto source = open();
  EXPECT_FALSE(source->sample(39).neighbours.tokens.empty());
  EXPECT_TRUE(mentions(error_of([&] { source->sample(40); }), {"no neighbours for sample 40"}));

  neighbours.neighbours = 4;
  EXPECT_TRUE(mentions(open_error(), {"--retro-query-num-neighbors-save 4"}));
  neighbours.chunk_length = 6;
  EXPECT_TRUE(mentions(open_error(), {"--retro-gpt-chunk-length 4"}));
}

TEST_F(NeighbourSearch, NeverRetrievesWhatALaterSplitHoldsOut) {
  write_corpus(numbered_documents(40));
  build();
  data.split = {2, 1, 1};
  requested = {40, 4, 0};
  query();
  EXPECT_EQ(recorded.warnings, "");
  EXPECT_LT(last_retrieved(*open(), 40), 20);
  EXPECT_LT(last_retrieved(*open(Part::valid), 4), 20);
}

TEST_F(NeighbourSearch, SiftsStoredNeighboursByWhatTheRunHoldsOut) {
  const std::vector<Ids> all = numbered_documents(40);
  write_corpus(all);
  build();
  write_corpus({all.begin(), all.begin() + 20}, false, "train");
  write_corpus({all.begin() + 20, all.end()}, true, "test");
  data.blend = {};
  data.part_blends[0].prefixes = {folder / "train"};
  query();
  EXPECT_GE(last_retrieved(*open(), 40), 20);
  data.part_blends[2].prefixes = {folder / "test"};
  EXPECT_LT(last_retrieved(*open(), 40), 20);
  expect_no_own_documents(*open(), 40);
}

TEST_F(NeighbourSearch, NeverRetrievesValidationTextThatTheTrainingSetHoldsToo) {
  const std::vector<Ids> all = numbered_documents(40);
  write_corpus(all);
  build();
  write_corpus({all.begin() + 20, all.end()}, false, "valid");
  data.blend = {};
  data.part_blends[0].prefixes = {folder / "corpus"};
  data.part_blends[1].prefixes = {folder / "valid"};
  query();
  EXPECT_LT(last_retrieved(*open(), 40), 20);
  data.part_blends[1] = data.part_blends[0];
  expect_no_own_documents(*open(), 40);
}

TEST_F(NeighbourSearch, ExcludesCopiesWithinOneSet) {
  std::vector<Ids> twice = numbered_documents(20);
  for (const Ids& document : numbered_documents(20)) twice.push_back(document);
  prepare(twice);
  expect_no_own_documents(*open(), 40);
}

TEST_F(NeighbourSearch, KnowsItsDocumentsInACopyWithOneMore) {
  std::vector<Ids> documents = numbered_documents(30);
  write_corpus(documents);
  build();
  documents.insert(documents.begin(), numbered_document(30, 12));
  write_corpus(documents, true, "again");
  data.blend.prefixes = {folder / "again"};
  query();
  expect_no_own_documents(*open(), 40);

  data.split = {16, 15, 0};
  query();
  EXPECT_LT(last_retrieved(*open(), 40), 15);
}

TEST_F(NeighbourSearch, KnowsItsDocumentsInABlendOfOverlappingSets) {
  const std::vector<Ids> all = numbered_documents(30);
  write_corpus({all.begin() + 5, all.end()}, false, "tail");
  data.blend = {{folder / "corpus", folder / "tail"}, {1, 1}};
  prepare(all);
  expect_no_own_documents(*open(), 40);
  neighbours.shuffled = true;
  expect_no_own_documents(*open(), 40);
}

TEST_F(NeighbourSearch, KnowsTextThatWasCutIntoOtherDocuments) {
  std::vector<Ids> pieces;
  Ids joined;
  for (int32_t d = 0; d < 12; ++d) {
    pieces.push_back(numbered_document(d, 33 + d));
    joined.insert(joined.end(), pieces.back().begin(), pieces.back().end());
  }
  write_corpus({joined});
  build();
  write_corpus(pieces, false, "pieces");
  data.blend.prefixes = {folder / "pieces"};
  query();
  expect_no_own_documents(*open(), 40);
}

TEST_F(NeighbourSearch, FindsAQuotationInAnotherDataSet) {
  std::vector<Ids> documents = numbered_documents(20);
  const Ids quoted = numbered_document(50, 40);
  documents[7].resize(8);
  documents[7].insert(documents[7].end(), quoted.begin(), quoted.end());
  write_corpus(documents);
  build();
  Ids quoting = numbered_document(60, 4);
  quoting.insert(quoting.end(), quoted.begin(), quoted.end());
  write_corpus({quoting}, false, "other");
  data.blend.prefixes = {folder / "other"};
  WholePart part = open_whole_part(data, Part::train);
  neighbours.search = search;
  attach_live_neighbours(part, neighbours, data,
                         make_tokenizer({.kind = TokenizerKind::null, .null_vocab_size = kEod}),
                         backend);
  const Ids found = part.source->sample(1).neighbours.tokens;
  EXPECT_EQ(Ids(found.begin(), found.begin() + 8), Ids(quoted.begin() + 8, quoted.begin() + 16));
}

TEST_F(NeighbourSearch, RefusesChangedDataButFindsMovedData) {
  std::vector<Ids> documents = numbered_documents(30);
  prepare(documents);
  const Ids expected = open()->sample(3).neighbours.tokens;
  write_corpus(documents, false, "moved");
  documents[17][5] += 50;
  write_corpus(documents);
  EXPECT_TRUE(mentions(open_error(), {"made for other data", "corpus has changed"}));
  data.blend.prefixes = {folder / "moved"};
  EXPECT_EQ(open()->sample(3).neighbours.tokens, expected);
}

TEST_F(NeighbourSearch, KeepsItsBlocksUnlessTheSearchChanges) {
  requested[0] = 25;
  prepare(numbered_documents(60));
  const Ids expected = open()->sample(12).neighbours.tokens;
  std::filesystem::remove(NeighbourSet::list(search.project, Part::train)[0].block_file(12));
  EXPECT_TRUE(mentions(open_error(), {"is missing", "retro query"}));

  requested[0] = 40;
  query();  // Of four blocks the first is whole, the second gone and the third short.
  EXPECT_TRUE(mentions(recorded.info, {"train neighbours: 90 chunks", "30 were done"}));
  EXPECT_EQ(open()->sample(12).neighbours.tokens, expected);

  search.hits = 3;
  EXPECT_TRUE(mentions(error_of([&] { query(); }), {"another search", "--overwrite"}));
  query(true);
  EXPECT_TRUE(mentions(recorded.info, {"are replaced", "train neighbours: 120 chunks"}));
  EXPECT_TRUE(mentions(recorded.warnings, {"fewer than 3 neighbours"}));
}

}  // namespace
}  // namespace bevatron::retrieval
