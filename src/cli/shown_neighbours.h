#pragma once

#include <span>
#include <string>

#include "base/json.h"
#include "data/batch_source.h"
#include "data/tokenizer.h"
#include "retrieval/neighbour_sources.h"

namespace bevatron {

/// [rows, chunks, neighbours, neighbour length], for the chunks that the rows still have.
OrderedJson neighbours_as_json(std::span<const Sample> rows, const NeighbourConfig& config);

/// A line for each neighbour of each chunk.
std::string neighbours_as_text(const Sample& row, const NeighbourConfig& config,
                               const Tokenizer& tokenizer);

}  // namespace bevatron
