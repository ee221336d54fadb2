#pragma once

#include <string>

#include "checkpoint/file_lock.h"

namespace bevatron::retrieval {

/// Where things lie in a project. All are in one subfolder, apart from any files of Megatron's.
struct Project {
  Path root;

  Path folder() const { return root / "retrieval"; }
  Path description() const { return folder() / "database.json"; }
  Path remembered_flags() const { return folder() / "flags.json"; }
  Path chunks() const { return folder() / "chunks.safetensors"; }
  Path term_weights() const { return folder() / "terms.safetensors"; }
  Path embeddings() const { return folder() / "embeddings"; }
  Path neighbours() const { return folder() / "neighbours"; }
  Path index(std::string description) const;

  /// Held by whoever writes to the project.
  FileLock lock() const;
  /// Relative if `path` is inside the project, which can then be moved; otherwise absolute.
  Path portable(const Path& path) const;
};

}  // namespace bevatron::retrieval
