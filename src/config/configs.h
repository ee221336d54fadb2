#pragma once

// From flags to a command's checked configuration. Each function throws one UsageError that lists
// every invalid setting, and then writes its notes and warnings to `log`: give the ranks that
// should stay quiet a silent Log. They read checkpoint descriptions and the tokenizer (for the
// vocabulary's size and the end token), and the records of instruction tuning (whose number is the
// length of the run), and they write nothing. Weights and preprocessed data are only sampled, and
// only to tell whether a saved run is the one to go on with.

#include <cstdint>
#include <string>
#include <vector>

#include "base/log.h"
#include "config/flags/flags.h"
#include "data/chat/conversation.h"
#include "infer/engine.h"
#include "retrieval/neighbour_sources.h"
#include "train/train_config.h"

namespace bevatron {

TrainConfig train_config(const Flags& flags, int world_size, const Log& log);

/// Where a rank writes under --trace-file.
Path trace_file_of(const Flags& flags, int rank);

/// The part of a training run that decides what it is fed.
struct BatchesConfig {
  TokenizerSpec tokenizer;
  std::shared_ptr<const DataSource> data_source;
  DataSettings data;
  std::optional<NeighbourConfig> neighbours;  ///< Of those that the samples come with.
  bool has_tiles = false;
  RunSchedule schedule;
  Part part = Part::train;
  LoaderOrder layout;  ///< As the flags say. `data.order` is that of the resumed run, if any.
  Progress start;      ///< Where that run is.
};

BatchesConfig batches_config(const Flags& flags, const Log& log);

struct EvalConfig {
  ModelSpec model;
  ExecutionConfig execution;
  MeshShape mesh;
  TokenizerSpec tokenizer;
  std::shared_ptr<const DataSource> data_source;
  DataSettings data;
  /// How neighbours are searched for as samples are read, and the text that must not be found.
  std::optional<std::pair<NeighbourConfig, TextFiles>> search;
  ReferenceConfig reference;
  Part part = Part::valid;
  int64_t micro_batch = 1;
  std::vector<Path> candidates;  ///< As LoadConfig's, but never empty.
  bool json = false;
};

EvalConfig eval_config(const Flags& flags, int world_size, const Log& log);

class Findings;
struct Source;

/// For the commands that generate text, whose other checks share `findings`.
EngineConfig read_engine(const Flags& flags, const Source& source, Findings& findings);
/// The checkpoint in `folder`, as the flags of `generate` would run it.
EngineConfig engine_config(const Path& folder, const Flags& flags, const Log& log);

struct GenerateConfig {
  EngineConfig engine;
  TextRequest request;
  bool json = false;
};

/// For a model that is loaded apart from its prompts: the turns that the flags put around one.
Conversation conversation_of(const Flags& flags, std::string prompt);

GenerateConfig generate_config(const Flags& flags, const Log& log);

}  // namespace bevatron
