#include "retrieval/project.h"

#include <algorithm>

#include "base/error.h"

namespace bevatron::retrieval {

Path Project::index(std::string description) const {
  std::ranges::replace(description, '/', '_');
  return folder() / "index" / (description + ".faiss");
}

FileLock Project::lock() const {
  create_folder(folder());
  std::optional<FileLock> held = FileLock::try_acquire(folder() / "lock");
  if (!held) fail("another `bevatron retro` is at work in {}; wait for it", root.string());
  return std::move(*held);
}

Path Project::portable(const Path& path) const {
  Path whole = std::filesystem::absolute(path).lexically_normal();
  Path within = whole.lexically_relative(std::filesystem::absolute(root).lexically_normal());
  return within.empty() || *within.begin() == ".." ? whole : within;
}

}  // namespace bevatron::retrieval
