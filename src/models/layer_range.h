#pragma once

#include "models/execution.h"

namespace bevatron {

struct LayerRange {
  int64_t first = 0;
  int64_t count = 0;
};

/// A stage's place in the pipeline. Stages follow each other through the ranks, chunk after chunk.
struct StagePlace {
  int rank = 0;
  int ranks = 1;
  int chunk = 0;
  int chunks = 1;

  bool is_first() const { return rank == 0 && chunk == 0; }
  bool is_last() const { return rank == ranks - 1 && chunk == chunks - 1; }
};

LayerRange layers_of_stage(int64_t layers, const PipelineSplit& split, const StagePlace& place);

}  // namespace bevatron
