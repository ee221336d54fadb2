#pragma once

#include <memory>

#include "data/chat/encoded_records.h"
#include "data/epoch_layout.h"
#include "data/pretraining_data.h"

namespace bevatron {

/// The records of an instruction-tuning run.
struct InstructionData {
  ChatTemplate format;
  PerPart<std::shared_ptr<const EncodedRecords>> parts;  ///< Null where there are none.
  EpochLayout layout;                                    ///< Of the training part.
};

/// Samples in the order of PyTorch's DistributedSampler. Training epoch e is shuffled with
/// seed + e; the other parts repeat one shuffle. Every epoch is a whole number of global batches,
/// and the places that a short last one leaves hold empty samples.
PerPart<std::unique_ptr<BatchSource>> open_instruction_data(const InstructionData& data,
                                                            const LoaderOrder& order,
                                                            uint32_t seed);

/// Each record of a part once, in file order. The source is null if there is no such part.
WholePart open_whole_part(const InstructionData& data, Part part);

}  // namespace bevatron
