#pragma once

#include <array>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/files.h"

// Energon's descriptions of data: a metadataset's YAML, and the .nv-meta folder of a data set.

namespace bevatron {

inline constexpr std::string_view kMetaFolder = ".nv-meta";
/// In that folder, it is read in place of dataset.yaml, which may then keep a Python loader.
inline constexpr std::string_view kOwnDescription = "bevatron.yaml";
inline constexpr int kOwnDescriptionVersion = 1;
/// Energon's names for training, validation and test.
inline constexpr std::array<std::string_view, 3> kSplitNames{"train", "val", "test"};

enum class SampleType { captioning, question, multiple_choice, dialogue, ocr };

/// Energon's name for the type, such as "VQASample".
std::string_view name_of(SampleType type);

struct ShardEntry {
  std::string name;                ///< Relative to the data set's folder.
  int64_t samples = 0;             ///< With the excluded ones.
  std::set<std::string> excluded;  ///< Names of samples.
};

/// One split of one data set.
struct DatasetEntry {
  Path folder;
  double weight = 1;  ///< Those of a blend add up to 1.
  SampleType type = SampleType::dialogue;
  std::map<std::string, std::string> field_map;
  std::set<std::string, std::less<>> flavors;  ///< The subflavors that are true.
  std::vector<ShardEntry> shards;
};

/// Whether `path` is a prepared folder, or a YAML file by its name.
bool is_energon_path(const Path& path);

/// The data sets that `path`, a metadataset or a prepared folder, blends into `split`. None if it
/// has no such split.
std::vector<DatasetEntry> read_catalog(const Path& path, std::string_view split);

}  // namespace bevatron
