#pragma once

#include "config/data_kinds.h"
#include "data/images/image_format.h"
#include "models/vision/config.h"

// The data flags of vision-language models. `saved` may be null.

namespace bevatron {

/// `tiling`, with what the tiling flags change in it.
Tiling read_tiling(const Flags& flags, Tiling tiling, Findings& findings);

/// The checkpoint's format, or else the tower's usual one, with what the flags change in it. A run
/// that names a --tokenizer-prompt-format describes tiles and tags in full, as in Megatron.
ImageFormat read_image_format(const Flags& flags, const VisionConfig& vision,
                              const Vocabulary& vocabulary, const CheckpointInfo* saved,
                              Findings& findings);

/// Whether the model has a vision part, and the flags do not name data of text alone.
bool reads_images(const DataRequest& request, const TextFiles& files);

/// 1 for each split that the image data has, and 0 for the others.
PerPart<double> image_splits(const TextFiles& files, Findings& findings);

}  // namespace bevatron
