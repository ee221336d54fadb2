#pragma once

#include <gtest/gtest.h>

#include "backend/cpu/cpu_backend.h"
#include "data/io/dataset_writer.h"
#include "retrieval/build.h"
#include "retrieval/neighbour_sources.h"
#include "retrieval/query.h"
#include "support/files.h"
#include "support/messages.h"

namespace bevatron::retrieval {

using Ids = std::vector<int32_t>;

inline constexpr int32_t kEod = 9999;
inline constexpr int64_t kChunk = 4;

/// Document d has the tokens 100 d, 100 d + 1 and so on, so each token tells where it is from.
inline Ids numbered_document(int32_t document, int32_t length) {
  Ids ids;
  for (int32_t place = 0; place < length; ++place) ids.push_back(100 * document + place);
  return ids;
}

/// A project over NullTokenizer's ids, with chunks of 4 tokens and samples of 12.
class ProjectTest : public ::testing::Test {
 protected:
  ProjectTest() {
    data.blend.prefixes = {folder / "corpus"};
    build_config.project = search.project = {folder / "project"};
  }

  /// Each document is one sequence, or two if `halved`.
  void write_corpus(const std::vector<Ids>& documents, bool halved = false,
                    const Path& name = "corpus") const {
    TokenizedDocuments all;
    for (const Ids& document : documents) {
      all.ids.insert(all.ids.end(), document.begin(), document.end());
      all.ids.push_back(kEod);
      const auto length = static_cast<int32_t>(document.size() + 1);
      if (halved) all.sequence_lengths.push_back(length / 2);
      all.sequence_lengths.push_back(halved ? length - length / 2 : length);
      all.document_ends.push_back(std::ssize(all.sequence_lengths));
    }
    DatasetWriter writer(folder / name, kEod + 1, true);
    writer.append(all);
    writer.finish();
    writer.commit();
  }

  static std::vector<Ids> numbered_documents(int32_t count) {
    std::vector<Ids> documents(count);
    for (int32_t d = 0; d < count; ++d) documents[d] = numbered_document(d, 9 + d % 11);
    return documents;
  }

  void build() {
    build_config.data = data;
    build_config.index = search.index;
    build_database(build_config, *tokenizer, backend, recorded.log());
  }

  void query(bool overwrite = false) {
    query_neighbours({search, data, requested, 3, 30, 200, {}, overwrite}, *tokenizer, backend,
                     recorded.log());
  }

  std::unique_ptr<BatchSource> open(Part part = Part::train) {
    auto sources = open_pretraining_data(data, requested, {});
    neighbours.search = search;
    attach_stored_neighbours(sources, neighbours, data, requested, {});
    return std::move(sources[static_cast<size_t>(part)]);
  }

  std::string open_error() {
    return test::error_of([&] { open(); });
  }

  const test::TempFolder folder;
  const std::unique_ptr<Tokenizer> tokenizer =
      make_tokenizer({.kind = TokenizerKind::null, .null_vocab_size = kEod});
  cpu::CpuBackend backend{1};
  test::RecordedLog recorded;
  PretrainingDataConfig data{{.seq_length = 3 * kChunk, .vocab_size = kEod + 1, .eod = kEod},
                             {.split = {1, 0, 0}}};
  PerPart<int64_t> requested{40, 0, 0};
  BuildConfig build_config{
      .chunk_length = kChunk, .chunks_per_block = 50, .sequences_per_block = 7, .threads = 1};
  SearchConfig search{.threads = 1};
  NeighbourConfig neighbours{.chunk_length = kChunk};
};

}  // namespace bevatron::retrieval
