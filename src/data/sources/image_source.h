#pragma once

#include "data/images/image_format.h"
#include "data/sources/data_source.h"
#include "data/tokenizer.h"

namespace bevatron {

/// The data of a vision-language run.
struct ImageData {
  Path path;         ///< An Energon metadataset, or a data set's folder.
  Path prompt_file;  ///< May be empty.
  ImageFormat format;
  TokenizerSpec tokenizer;
  int64_t max_text_tokens = 0;  ///< Before images are merged in. 0 is no limit.
  int workers = 1;
  /// Each validation reads the same this many samples. With 0, validations read on and on.
  int64_t validation_samples = 0;
  Path loader_folder;  ///< --dataloader-save, or empty.
};

/// A sample that cannot be used is reported to the log. In an endless part another one, drawn by
/// its place alone, stands in for it, so that no other sample moves. In a whole part it is empty.
std::shared_ptr<const DataSource> image_source(ImageData data);

/// How many of its first `count` training samples a run draws from each set of a blend.
std::vector<int64_t> count_image_draws(const std::vector<double>& weights, uint32_t seed,
                                       int64_t count);

}  // namespace bevatron
