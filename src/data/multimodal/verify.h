#pragma once

#include "data/multimodal/dialogue_sets.h"

namespace bevatron {

inline constexpr size_t kMaxListedFaults = 100;

/// One split of one data set.
struct DatasetReport {
  std::string_view split;
  Path folder;
  SampleType type = SampleType::dialogue;
  double weight = 1;
  int64_t shards = 0;
  int64_t samples = 0;
  int64_t images = 0;  ///< In the usable samples.
  int64_t unusable = 0;
  std::vector<SampleFault> faults;  ///< The first of them.
};

/// Reads every sample of a metadataset or data set and decodes its images, on `threads` threads.
/// What depends on the tokenizer or on lengths is not checked.
std::vector<DatasetReport> verify_image_data(const Path& path, int threads);

}  // namespace bevatron
