#pragma once

#include <memory>
#include <optional>

#include "config/findings.h"
#include "models/retro/config.h"
#include "retrieval/neighbour_sources.h"

namespace bevatron {

class Retriever;

SearchConfig search_config(const Flags& flags);

/// How pretraining samples get their neighbours; nothing if the model reads none of a project's.
std::optional<NeighbourConfig> read_neighbours(const Flags& flags,
                                               const std::optional<RetroConfig>& retro,
                                               Findings& findings);

/// Null without --retro-project-dir.
std::unique_ptr<Retriever> open_retriever(const Flags& flags, const Tokenizer& tokenizer,
                                          Backend& backend, const Log& log);

}  // namespace bevatron
