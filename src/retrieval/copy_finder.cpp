#include "retrieval/copy_finder.h"

#include <algorithm>

#include "retrieval/chunk_table.h"

namespace bevatron::retrieval {
namespace {

/// A document has an anchor every so many tokens, so any stretch of twice that holds one.
constexpr int64_t kAnchorTokens = 16;
/// Boilerplate has the same anchor in countless documents, of which a few are compared.
constexpr int64_t kComparedAnchors = 16;

/// Part of a document, without end tokens.
struct Surroundings {
  std::vector<int32_t> tokens;
  int64_t middle = 0;  ///< Where the place that was asked for lies.
};

/// The tokens of a document around `start` of `sequence`, as far as it has them.
Surroundings read_around(const IndexedDataset& dataset, int64_t sequence, int64_t start,
                         int64_t before, int64_t after, int32_t eod) {
  const IndexRange document = whole_document(dataset.index(), sequence);
  Surroundings around;
  std::vector<int32_t>& tokens = around.tokens;
  const auto insert = [&](auto where, int64_t from, int64_t first, int64_t count) {
    std::vector<int32_t> piece(count);
    dataset.read(from, first, piece);
    std::erase(piece, eod);
    tokens.insert(where, piece.begin(), piece.end());
  };
  for (int64_t at = sequence, end = start; std::ssize(tokens) < before;) {
    if (end == 0 && at == document.first) break;
    if (end == 0) end = dataset.length(--at);
    const int64_t count = std::min(end, before - std::ssize(tokens));
    end -= count;
    insert(tokens.begin(), at, end, count);
  }
  around.middle = std::ssize(tokens);
  const int64_t wanted = around.middle + after;
  for (int64_t at = sequence, first = start;
       std::ssize(tokens) < wanted && at < document.first + document.count;) {
    const int64_t count = std::min(dataset.length(at) - first, wanted - std::ssize(tokens));
    if (count <= 0) {
      at += 1;
      first = 0;
      continue;
    }
    insert(tokens.end(), at, first, count);
    first += count;
  }
  return around;
}

}  // namespace

CopyFinder::CopyFinder(std::span<const SequenceRun> text, int32_t eod)
    : runs_(text.begin(), text.end()), eod_(eod) {
  for (uint32_t run = 0; run < runs_.size(); ++run) {
    const auto& [dataset, sequences] = runs_[run];
    for (int64_t next = sequences.first; next < sequences.first + sequences.count;) {
      const IndexRange document = whole_document(dataset->index(), next);
      add_document(run, document);
      next = document.first + document.count;
    }
  }
  std::ranges::stable_sort(anchors_, {}, &Anchor::checksum);
}

void CopyFinder::add_document(uint32_t run, IndexRange document) {
  const IndexedDataset& dataset = *runs_[run].dataset;
  std::vector<int32_t> tokens;
  std::vector<int32_t> pending;
  Anchor anchor{.run = run};
  for (int64_t sequence = document.first; sequence < document.first + document.count; ++sequence) {
    tokens.resize(dataset.length(sequence));
    dataset.read(sequence, 0, tokens);
    for (uint32_t place = 0; place < tokens.size(); ++place) {
      if (tokens[place] == eod_) continue;
      if (pending.empty()) {
        anchor.sequence = static_cast<uint32_t>(sequence);
        anchor.start = place;
      }
      pending.push_back(tokens[place]);
      if (std::ssize(pending) < kAnchorTokens) continue;
      anchor.checksum = chunk_checksum(pending);
      anchors_.push_back(anchor);
      pending.clear();
    }
  }
  // A short document may have no other anchor, or only those of boilerplate.
  const std::vector<int32_t> whole =
      read_around(dataset, document.first, 0, 0, kLongStretch, eod_).tokens;
  if (whole.empty() || std::ssize(whole) == kLongStretch) return;
  anchors_.push_back({chunk_checksum(whole), run, static_cast<uint32_t>(document.first), 0});
}

IndexRange CopyFinder::copy_at(std::span<const int32_t> text, int64_t at,
                               std::span<const int32_t> anchor) const {
  const auto same =
      std::ranges::equal_range(anchors_, chunk_checksum(anchor), {}, &Anchor::checksum);
  IndexRange longest{0, 0};
  for (const Anchor& known : std::span(same).first(std::min(std::ssize(same), kComparedAnchors))) {
    const auto [other, middle] = read_around(*runs_[known.run].dataset, known.sequence, known.start,
                                             kLongStretch, kLongStretch, eod_);
    const int64_t most_before = std::min(at, middle);
    const int64_t most_after = std::min(std::ssize(text) - at, std::ssize(other) - middle);
    int64_t before = 0;
    int64_t after = 0;
    while (before < most_before && text[at - before - 1] == other[middle - before - 1]) ++before;
    while (after < most_after && text[at + after] == other[middle + after]) ++after;
    const bool is_copy =
        before + after >= kLongStretch || (before == most_before && after == most_after);
    if (is_copy && before + after > longest.count) longest = {at - before, before + after};
  }
  return longest;
}

bool CopyFinder::finds(const IndexedDataset& dataset, int64_t sequence, IndexRange tokens) const {
  constexpr int64_t kMargin = 2 * kAnchorTokens;
  constexpr int64_t kReach = kMargin + kLongStretch;
  const auto [around, first] =
      read_around(dataset, sequence, tokens.first, kReach, tokens.count + kReach, eod_);
  const std::span text(around);
  if (std::ssize(text) < kLongStretch && copy_at(text, 0, text).count > 0) return true;
  const int64_t end = first + tokens.count;
  const int64_t last = std::min(end + kMargin, std::ssize(text)) - kAnchorTokens;
  for (int64_t at = std::max<int64_t>(first - kMargin, 0); at <= last; ++at) {
    const IndexRange copy = copy_at(text, at, text.subspan(at, kAnchorTokens));
    if (copy.first < end && copy.first + copy.count > first) return true;
  }
  return false;
}

}  // namespace bevatron::retrieval
