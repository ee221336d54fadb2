#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"
#include "cli/config/findings.h"
#include "train/train_config.h"

namespace bevatron {

/// What a command starts from.
struct Source {
  std::vector<Path> candidates;            ///< Best first; the first one is `checkpoint`.
  std::unique_ptr<Checkpoint> checkpoint;  ///< Null on a fresh start.
  bool pretrained = false;                 ///< Whether it came from --pretrained-checkpoint.

  const CheckpointInfo* info() const { return checkpoint ? &checkpoint->info() : nullptr; }
};

/// The best checkpoint in `folder` that opens, or none if it holds none. Damaged ones are passed
/// over with a warning; if there are only such, the checks stop.
Source open_source(const Path& folder, Findings& findings, const Log& log);

/// --load, for a command that cannot do without a checkpoint.
Source read_required_source(const Flags& flags, Findings& findings, const Log& log);

/// --load, or else --pretrained-checkpoint, or else a fresh start.
Source read_training_source(const Flags& flags, Findings& findings, const Log& log);

LoadConfig read_load_config(const Flags& flags, const Source& source, Findings& findings);

}  // namespace bevatron
