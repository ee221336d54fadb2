#include "retrieval/documents.h"

#include <algorithm>

namespace bevatron::retrieval {

int64_t find_document(const IndexFile& index, int64_t sequence) {
  int64_t low = 0;
  for (int64_t high = index.document_count(); high - low > 1;) {
    const int64_t middle = low + (high - low) / 2;
    (index.document_start(middle) <= sequence ? low : high) = middle;
  }
  return low;
}

IndexRange whole_document(const IndexFile& index, int64_t sequence) {
  if (index.document_count() <= 0) return {sequence, 1};
  const int64_t document = find_document(index, sequence);
  const int64_t first = std::clamp<int64_t>(index.document_start(document), 0, sequence);
  const int64_t end =
      std::clamp(index.document_start(document + 1), sequence + 1, index.sequence_count());
  return {first, end - first};
}

}  // namespace bevatron::retrieval
