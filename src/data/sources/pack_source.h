#pragma once

#include "data/chat/packs.h"
#include "data/sources/data_source.h"

namespace bevatron {

/// The rows of a file that belong to one part.
struct PackRange {
  std::shared_ptr<const Packs> packs;
  std::string name;
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

struct PackBlend {
  std::vector<PackRange> sets;  ///< None is empty.
  std::vector<double> weights;  ///< One per set, or none to weigh them by their rows.
};

/// Megatron's order for --sft: each set's rows as they lie in its file, over and over, blended like
/// text. Only the cyclic loader shuffles them.
std::shared_ptr<const DataSource> pack_source(PerPart<PackBlend> parts, ChatTemplate format);

}  // namespace bevatron
