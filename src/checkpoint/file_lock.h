#pragma once

#include <optional>

#include "base/files.h"

namespace bevatron {

/// An exclusive lock that ends with this object or its process, however that ends.
class FileLock {
 public:
  /// Creates the file if need be. Nothing if another holds the lock, or the folder is gone.
  static std::optional<FileLock> try_acquire(const Path& path);

  FileLock(FileLock&& other) noexcept;
  FileLock& operator=(FileLock&& other) noexcept;
  /// Removes the file.
  ~FileLock();

  /// False on a file system that has no locks.
  bool enforced() const { return enforced_; }
  /// Tells the lock that its file, or a folder above it, was renamed.
  void moved_to(const Path& path) { path_ = path; }

 private:
  FileLock(Path path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

  Path path_;
  int descriptor_ = -1;
  bool enforced_ = true;
};

}  // namespace bevatron
