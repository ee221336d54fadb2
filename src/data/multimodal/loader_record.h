#pragma once

#include "data/sources/image_source.h"

// What --dataloader-save keeps beside each checkpoint. The checkpoint's count of samples is the
// whole position in the data, so the record only tells whether that data is still the same.

namespace bevatron {

/// Both do nothing unless `data` has a loader folder.
void save_loader_record(const ImageData& data, int64_t iteration, int64_t consumed_samples);
/// An Error if that iteration's record is damaged, or has other training sets or weights.
void check_loader_record(const ImageData& data, int64_t iteration);

}  // namespace bevatron
