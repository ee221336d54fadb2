#pragma once

#include <memory>

#include "data/sources/text_source.h"
#include "retrieval/search_config.h"

// Sources that give pretraining samples their neighbours.

namespace bevatron {

class Backend;
class Tokenizer;

struct NeighbourConfig {
  SearchConfig search;
  int64_t chunk_length = 64;
  int64_t neighbours = 2;
  int64_t retrieved_chunks = 2;
  bool mock = false;         ///< They are made up, as the text is.
  bool shuffled = false;     ///< Each sample gets those of another.
  bool verify_count = true;  ///< Refuse at once a run that outlasts the stored neighbours.
};

/// Wraps the result of open_pretraining_data(data, requested), with what `retro query` stored. It
/// refuses neighbours of other data or another order. Mock data gets random ones.
void attach_stored_neighbours(OpenParts& sources, const NeighbourConfig& config,
                              const PretrainingDataConfig& data, const PerPart<int64_t>& requested,
                              const Log& log);

/// `text`, whose open parts get stored neighbours in that way. `files` are those that it reads.
std::shared_ptr<const DataSource> with_stored_neighbours(std::shared_ptr<const DataSource> text,
                                                         TextFiles files, NeighbourConfig config);

/// Wraps the result of open_whole_part(data, ...), and searches as each sample is read: so read
/// only from the thread that uses `backend`.
void attach_live_neighbours(WholePart& part, const NeighbourConfig& config,
                            const PretrainingDataConfig& data, std::unique_ptr<Tokenizer> tokenizer,
                            Backend& backend);

}  // namespace bevatron
