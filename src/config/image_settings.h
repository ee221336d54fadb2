#pragma once

#include "config/vocabulary.h"
#include "data/multimodal/image_data.h"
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

/// Sets `data.images` if there is a `vision` part and the flags do not name data of text alone.
/// `validation_samples` is as in ImageData. Returns the format of any model with a vision part.
std::optional<ImageFormat> read_image_data(PretrainingDataConfig& data, const Flags& flags,
                                           const std::optional<VisionConfig>& vision,
                                           const Vocabulary& vocabulary,
                                           const CheckpointInfo* saved, int64_t validation_samples,
                                           Findings& findings);

}  // namespace bevatron
