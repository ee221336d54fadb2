#pragma once

#include <string>
#include <vector>

#include "base/files.h"
#include "base/log.h"
#include "data/parts.h"

namespace bevatron {

/// The files of one split, relative to their data set's folder.
struct FolderSplit {
  std::string config;
  std::string name;  ///< Empty for files that belong to no split.
  std::vector<Path> files;
};

/// The splits that the head of a README.md gives to `files`, for its default or only configuration
/// that has any of them. None if it does not say. `origin` names the README.
std::vector<FolderSplit> splits_of_card(std::string_view readme, const Path& origin,
                                        const std::vector<Path>& files);

/// The splits that the names of `files`, which are below `folder`, speak of.
std::vector<FolderSplit> splits_by_names(const Path& folder, const std::vector<Path>& files);

/// "a, b, c and 4 more"
std::string some_names(const std::vector<std::string>& names);

/// A data set's folder, as the hub or `save_to_disk` leaves it, or any folder of data files.
class DataFolder {
 public:
  explicit DataFolder(const Path& folder);

  bool has_split(Part part) const { return !splits_for(part).empty(); }
  std::vector<Path> files(Part part, const Log& log) const;

 private:
  std::vector<const FolderSplit*> splits_for(Part part) const;
  const FolderSplit& choose(Part part) const;
  void check_one_copy(const FolderSplit& split) const;
  [[noreturn]] void refuse(std::string_view doubt, const Path& example) const;

  Path folder_;
  std::vector<FolderSplit> splits_;
  std::vector<std::string> other_files_;  ///< Those in none of splits_, data files first.
};

}  // namespace bevatron
