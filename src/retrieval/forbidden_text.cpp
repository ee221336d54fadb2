#include "retrieval/forbidden_text.h"

#include <algorithm>

#include "data/order/part_files.h"
#include "data/order/shares.h"

namespace bevatron::retrieval {
namespace {

constexpr int64_t kLongDocumentTokens = 1 << 17;
constexpr size_t kKeptLongDocuments = 256;

bool is_long_document(const SequenceRun& document) {
  const auto& [first, count] = document.sequences;
  int64_t tokens = 0;
  for (int64_t at = first; at < first + count && tokens < kLongDocumentTokens; ++at) {
    tokens += document.dataset->length(at);
  }
  return tokens >= kLongDocumentTokens;
}

}  // namespace

ForbiddenText::ForbiddenText(const ChunkTable& table, const PretrainingDataConfig& data)
    : table_(table), trained_(table.corpus_count()) {
  hold_out(data);
}

void ForbiddenText::hold_out(const PretrainingDataConfig& data) {
  const PartFiles files(data);
  if (!files.has_share(Part::train)) return;
  if (!files.has_share(Part::valid) && !files.has_share(Part::test)) return;
  std::vector<SequenceRun> held_out;
  const auto add = [&](const Path& prefix, Part part) {
    const IndexedDataset& set = sets_.emplace_back(prefix);
    const int64_t count = set.sequence_count();
    int64_t trained = part == Part::train ? count : 0;
    if (!files.has_own_files()) {
      trained = split_bounds(data.split, count, data.deepspeed_rounding)[1];
    }
    if (const auto corpus = table_.find_corpus(set)) {
      // A set that is given for training and for validation is not held out.
      if (trained_[*corpus]) return;
      trained_[*corpus] = trained;
    }
    held_out.push_back({&set, {trained, count - trained}});
  };
  for (const Part part : {Part::train, Part::valid, Part::test}) {
    if (part != Part::train && !files.has_own_files()) break;
    for (const Path& prefix : files.blend(part).prefixes) {
      if (find_dataset(prefix)) add(prefix, part);  // A part that is never read may be absent.
    }
  }
  held_out_.emplace(held_out, table_.eod());
}

bool ForbiddenText::is_found(const CopyFinder& finder, const Chunk& chunk) const {
  return finder.finds(table_.dataset_of(chunk), chunk.sequence, {chunk.start, chunk.length});
}

bool ForbiddenText::is_held_out(const Chunk& chunk) const {
  const auto trained = trained_[chunk.corpus];
  if (trained && chunk.sequence >= *trained) return true;
  return held_out_ && is_found(*held_out_, chunk);
}

ForbiddenText::Finders ForbiddenText::finders_of(std::span<const SequenceRun> documents) const {
  Finders finders;
  std::vector<SequenceRun> others;
  for (const SequenceRun& document : documents) {
    if (!is_long_document(document)) {
      others.push_back(document);
      continue;
    }
    const std::scoped_lock lock(mutex_);
    if (long_documents_.size() > kKeptLongDocuments) long_documents_.clear();
    auto& finder = long_documents_[{document.dataset, document.sequences.first}];
    if (!finder) finder = std::make_shared<CopyFinder>(std::span(&document, 1), table_.eod());
    finders.push_back(finder);
  }
  finders.push_back(std::make_shared<CopyFinder>(others, table_.eod()));
  return finders;
}

Exclusion ForbiddenText::for_sample(const SampleOrigin& origin) const {
  std::vector<SequenceRun> own;
  for (const int64_t sequence : origin.sequences) {
    const IndexRange document = whole_document(origin.dataset->index(), sequence);
    if (own.empty() || own.back().sequences.first != document.first) {
      own.push_back({origin.dataset, document});
    }
  }
  const auto corpus = own.empty() ? std::nullopt : table_.find_corpus(*origin.dataset);
  return [this, corpus, own, copies = finders_of(own)](const Chunk& chunk) {
    const auto holds_it = [&](const SequenceRun& document) {
      const auto& [first, count] = document.sequences;
      return chunk.sequence >= first && chunk.sequence - first < count;
    };
    return (corpus == chunk.corpus && std::ranges::any_of(own, holds_it)) || is_held_out(chunk) ||
           std::ranges::any_of(copies, [&](const auto& one) { return is_found(*one, chunk); });
  };
}

}  // namespace bevatron::retrieval
