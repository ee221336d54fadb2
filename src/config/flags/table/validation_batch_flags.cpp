#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

using namespace takes;
using enum Command;

constexpr FlagSpec kValidationBatches[] = {
    flag("--eval-global-batch-size", integer(1, kMaxBatch),
         "Samples in a batch of validation or test; by default --global-batch-size."),
    flag("--eval-micro-batch-size", integer(1, kMaxBatch),
         "Those that one rank runs at a time; by default --micro-batch-size."),
    flag("--start-eval-at-iter", integer(0, kMaxIterations),
         "Leave out the validations before step N."),
};

constexpr FlagGroup kValidationBatchGroups[] = {
    {"Batches of validation", {train, batches, retro}, kValidationBatches}};

}  // namespace

std::span<const FlagGroup> validation_batch_flags() { return kValidationBatchGroups; }

}  // namespace bevatron
