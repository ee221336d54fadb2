#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"

namespace bevatron::megatron {

/// --ckpt-format torch: one file for each tensor- and pipeline-parallel rank.
std::unique_ptr<Checkpoint> open_rank_files(const Path& folder, const Log& log);

/// --ckpt-format torch_dist: global tensors in chunks.
std::unique_ptr<Checkpoint> open_distributed(const Path& folder, const Log& log);

}  // namespace bevatron::megatron
