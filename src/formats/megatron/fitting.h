#pragma once

#include "formats/megatron/arguments_writer.h"

namespace bevatron::megatron {

/// Turns `info` into what Megatron can hold of it, with a model that computes the same function,
/// and chooses how to write that. Where there is no such model, it is a UsageError.
ExportLayout fit_export(CheckpointInfo& info, DType stored, const ConvertOptions& options,
                        const Log& log);

}  // namespace bevatron::megatron
