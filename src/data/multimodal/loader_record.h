#pragma once

#include "base/log.h"
#include "data/multimodal/image_data.h"

// What --dataloader-save keeps beside each checkpoint. The checkpoint's count of samples is the
// whole position in the data, so the record only tells whether that data is still the same.

namespace bevatron {

/// Both do nothing unless `data` has a loader folder.
void save_loader_record(const ImageData& data, int64_t iteration, int64_t consumed_samples);
/// Warns if the training data sets or their weights have changed since that iteration was saved.
void check_loader_record(const ImageData& data, int64_t iteration, const Log& log);

}  // namespace bevatron
