#pragma once

#include "formats/convert.h"

namespace bevatron::megatron {

/// Fills the empty `folder` with `source` as Megatron's --ckpt-format torch, under the settings of
/// `info`. The files will end up in info.folder.
LoadingAdvice write(const Checkpoint& source, CheckpointInfo info, const Path& folder,
                    const ConvertOptions& options, const Log& log);

}  // namespace bevatron::megatron
