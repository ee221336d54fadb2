#pragma once

#include "formats/megatron/arguments_writer.h"

namespace bevatron::megatron {

/// The flags under which Megatron computes the export in info.folder. Its --use-checkpoint-args
/// would not do: that leaves out the norms' epsilon, rotary scaling, the window and GELU's form.
LoadingAdvice loading_advice(const CheckpointInfo& info, const ExportLayout& layout);

}  // namespace bevatron::megatron
