#pragma once

#include <optional>

#include "data/instruction_data.h"

namespace bevatron {

/// The samples of each part of a run, at least `requested` of them; null for a part that has none.
/// They come from `instructions` if there are any, and then `data` gives only the seed and order.
inline PerPart<std::unique_ptr<BatchSource>> open_run_data(
    const PretrainingDataConfig& data, const std::optional<InstructionData>& instructions,
    const PerPart<int64_t>& requested, const Log& log) {
  return instructions ? open_instruction_data(*instructions, data.order, data.seed)
                      : open_pretraining_data(data, requested, log);
}

}  // namespace bevatron
