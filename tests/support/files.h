#pragma once

#include <gtest/gtest.h>

#include <string>
#include <string_view>

#include "base/files.h"

namespace bevatron::test {

/// A fresh folder that is removed with everything in it.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const Path& path() const { return path_; }
  Path operator/(const Path& name) const { return path_ / name; }
  /// Writes a file inside the folder and returns its path.
  Path write(const Path& name, std::string_view contents) const;

 private:
  Path path_;
};

std::string contents_of(const Path& file);

/// A path relative to the repository's root.
Path source_path(const Path& relative);
/// A path inside the optional `shared` folder of reference material beside the repository.
Path shared_path(const Path& relative);
/// Whether that folder is absent. In CI, where no test may be skipped for it, this throws.
bool lacks_shared();
Path executable_path();

}  // namespace bevatron::test

#define SKIP_WITHOUT_SHARED() \
  if (::bevatron::test::lacks_shared()) GTEST_SKIP() << "needs the reference values in ../shared"
