#pragma once

#include <optional>

#include "data/batch_source.h"
#include "retrieval/forbidden_text.h"
#include "retrieval/retriever.h"

namespace bevatron::retrieval {

/// The share of exact search's neighbours that an index finds, after the exclusion of a sample's
/// own documents. A neighbour that is as near as the right one counts.
struct Recall {
  double nearest = 0;  ///< Of each chunk's first neighbour.
  double all = 0;      ///< Of its first `width`.
  int64_t queries = 0;
};

struct RecallPlan {
  int64_t samples = 0;  ///< To spread the queries over.
  int64_t queries = 0;
  int64_t width = 0;
};

/// Takes one pass over the stored embeddings; nothing if they have been deleted.
std::optional<Recall> measure_recall(const SearchConfig& config, Retriever& retriever,
                                     const ForbiddenText& forbidden, const BatchSource& source,
                                     const RecallPlan& plan);

}  // namespace bevatron::retrieval
