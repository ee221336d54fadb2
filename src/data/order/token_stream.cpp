#include "data/order/token_stream.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/numbers.h"
#include "base/random.h"

namespace bevatron {
namespace {

constexpr int64_t kEntriesPerMark = 16;
constexpr int64_t kWordsPerMark = 2;

}  // namespace

SequenceRange SequenceRange::measure(std::shared_ptr<const IndexedDataset> dataset, int64_t begin,
                                     int64_t end) {
  int64_t tokens = 0;
  RandomKey hash;
  for (int64_t sequence = begin; sequence < end; ++sequence) {
    const int64_t length = dataset->length(sequence);
    tokens += length;
    hash = hash.with(length);
  }
  return {std::move(dataset), begin, end, tokens, hash.value};
}

int64_t TokenStream::table_size(int64_t entries) {
  return entries + kWordsPerMark * ceil_div(entries, kEntriesPerMark);
}

void TokenStream::mark_places(const SequenceRange& range, int64_t entries,
                              std::span<uint32_t> table) {
  int64_t place = 0;
  for (int64_t entry = 0; entry < entries; ++entry) {
    if (entry % kEntriesPerMark == 0) {
      std::memcpy(&table[entries + entry / kEntriesPerMark * kWordsPerMark], &place, sizeof place);
    }
    place += range.dataset->length(range.begin + table[entry]);
  }
}

TokenStream::TokenStream(SequenceRange range, int64_t entries, IndexTable table)
    : range_(std::move(range)), entries_(entries), table_(std::move(table)) {}

int64_t TokenStream::mark(int64_t number) const {
  int64_t place = 0;
  std::memcpy(&place, &table_.words[entries_ + number * kWordsPerMark], sizeof place);
  return place;
}

SampleOrigin TokenStream::read(int64_t place, std::span<int32_t> into) const {
  SampleOrigin origin{.dataset = range_.dataset.get()};
  int64_t low = 0;  // The last mark at or before `place`.
  for (int64_t high = ceil_div(entries_, kEntriesPerMark); high - low > 1;) {
    const int64_t middle = low + (high - low) / 2;
    (mark(middle) <= place ? low : high) = middle;
  }
  int64_t skip = place - mark(low);
  for (int64_t entry = low * kEntriesPerMark; !into.empty(); ++entry) {
    require(entry < entries_, "a read ends inside the stream");
    const int64_t sequence = range_.begin + table_.words[entry];
    const int64_t length = range_.dataset->length(sequence);
    if (skip < length) {
      const int64_t count = std::min(length - skip, std::ssize(into));
      range_.dataset->read(sequence, skip, into.first(count));
      origin.sequences.push_back(sequence);
      into = into.subspan(count);
    }
    skip = std::max<int64_t>(skip - length, 0);
  }
  return origin;
}

}  // namespace bevatron
