#include <algorithm>
#include <bit>

#include "base/numbers.h"
#include "retrieval/block_file.h"
#include "retrieval/chunk_table.h"
#include "retrieval/embed/words.h"
#include "retrieval/progress.h"

namespace bevatron::retrieval {
namespace {

class Chunker {
 public:
  Chunker(const Database& database, uint32_t corpus, const Tokenizer& tokenizer, int64_t vocab_size)
      : database_(database),
        corpus_(corpus),
        dataset_(database.corpora[corpus].prefix, vocab_size),
        tokenizer_(tokenizer) {
    if (dataset_.sequence_count() > UINT32_MAX) {
      fail("{} has more than 2^32 sequences; cut it into several sets", dataset_.prefix().string());
    }
  }

  void cut(int64_t sequence, std::vector<int32_t>& rows) const {
    int64_t length = dataset_.length(sequence);
    std::vector<int32_t> ids(1);
    if (length > 0) dataset_.read(sequence, length - 1, ids);
    if (length > 0 && ids[0] == database_.eod) length -= 1;
    for (int64_t start = 0; start < length; start += database_.chunk_length) {
      ids.resize(std::min(database_.chunk_length, length - start));
      dataset_.read(sequence, start, ids);
      if (words_of(text_of(ids, tokenizer_)).empty()) continue;
      const auto row = std::bit_cast<std::array<int32_t, kChunkColumns>>(
          Chunk{corpus_, static_cast<uint32_t>(sequence), static_cast<uint32_t>(start),
                static_cast<uint32_t>(ids.size()), chunk_checksum(ids)});
      rows.insert(rows.end(), row.begin(), row.end());
    }
  }

 private:
  const Database& database_;
  uint32_t corpus_;
  IndexedDataset dataset_;
  const Tokenizer& tokenizer_;
};

SafetensorsEntry table_entry(int64_t chunks) {
  return {"chunks", DType::i32, {chunks, kChunkColumns}};
}

void merge_blocks(const Project& project, uint64_t key, const std::vector<Path>& blocks) {
  const auto rows_of = [&](const Path& block) {
    return map_table(block, key, "chunks", DType::i32, {-1, kChunkColumns});
  };
  int64_t count = 0;
  for (const Path& block : blocks) count += rows_of(block).rows();
  if (count == 0) {
    fail("the training data has no words to retrieve; delete {} and build from other data",
         project.folder().string());
  }
  BlockWriter writer(project.chunks(), key, {table_entry(count)});
  for (const Path& block : blocks) writer.append(rows_of(block));
  writer.commit();
}

}  // namespace

void build_chunk_table(const Project& project, const Database& database, const Tokenizer& tokenizer,
                       int64_t vocab_size, const Log& log) {
  if (std::filesystem::exists(project.chunks())) return;
  int64_t sequences = 0;
  for (const Corpus& corpus : database.corpora) sequences += corpus.end - corpus.begin;
  ProgressReport progress(log, "chunking", sequences, "sequences");
  const Path scratch = project.folder() / "chunk-blocks";
  std::vector<Path> blocks;
  for (uint32_t number = 0; number < database.corpora.size(); ++number) {
    const Corpus& corpus = database.corpora[number];
    const Chunker chunker(database, number, tokenizer, vocab_size);
    for (int64_t first = corpus.begin; first < corpus.end; first += database.sequences_per_block) {
      const int64_t end = std::min(first + database.sequences_per_block, corpus.end);
      blocks.push_back(block_path(scratch / std::to_string(number), first));
      if (std::filesystem::exists(blocks.back())) {
        progress.skip(end - first);
        continue;
      }
      std::vector<int32_t> rows;
      for (int64_t sequence = first; sequence < end; ++sequence) {
        chunker.cut(sequence, rows);
        progress.advance(1);
      }
      BlockWriter writer(blocks.back(), database.key(),
                         {table_entry(std::ssize(rows) / kChunkColumns)});
      writer.append(Tensor::borrow(std::span(rows)));
      writer.commit();
    }
  }
  merge_blocks(project, database.key(), blocks);
  std::filesystem::remove_all(scratch);
  progress.finish();
}

}  // namespace bevatron::retrieval
