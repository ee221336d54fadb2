#pragma once

#include "config/loading.h"
#include "config/vocabulary.h"
#include "retrieval/neighbour_sources.h"
#include "train/run_schedule.h"

// From flags to the data of `train`, `plan`, `batches` and `eval`.

namespace bevatron {

/// What a command knows when it comes to its data.
struct DataRequest {
  const Flags& flags;
  const Vocabulary& vocabulary;
  const Source& source;
  Findings& findings;
  std::optional<VisionConfig> vision;
  std::optional<RetroConfig> retro;
  int64_t seq_length = 0;
  /// Null unless the command follows a training run, whose length the data may then set.
  RunSchedule* schedule = nullptr;
  int dp_size = 1;
  /// The part that must exist. Without a schedule, it is by default the one to measure.
  std::optional<Part> part;
  PerPart<bool> wanted{};  ///< The parts that are read. Without a schedule, that one alone.
  int world_size = 1;      ///< The processes that read the data.
  Log log;                 ///< For progress, which cannot wait for the findings.
  bool has_experts = false;
};

struct RunData {
  std::shared_ptr<const DataSource> source;
  PretrainingDataConfig text;               ///< The settings of any kind, and the files of text.
  std::optional<ImageFormat> image_format;  ///< Of any model with a vision part.
  std::optional<NeighbourConfig> neighbours;
  std::optional<Part> part;
};

/// Gives null unless the flags ask for its kind, and then reports those that only it could use.
using DataKind = std::shared_ptr<const DataSource>(const DataRequest& request, RunData& data);

DataKind read_pack_source, read_record_source, read_image_source, read_question_source;

RunData read_run_data(DataRequest request);

}  // namespace bevatron
