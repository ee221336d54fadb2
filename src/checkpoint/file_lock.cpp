#include "checkpoint/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "base/error.h"

namespace bevatron {
namespace {

bool names_file(const Path& path, int descriptor) {
  struct stat named{};
  struct stat opened{};
  return ::stat(path.c_str(), &named) == 0 && ::fstat(descriptor, &opened) == 0 &&
         named.st_dev == opened.st_dev && named.st_ino == opened.st_ino;
}

}  // namespace

std::optional<FileLock> FileLock::try_acquire(const Path& path) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) {
    const int code = errno;
    if (code == ENOENT) return std::nullopt;
    fail("cannot write in {}: {}", path.parent_path().string(), system_message(code));
  }
  const int code = ::flock(descriptor, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
  // The last holder may have removed the file between our opening and our locking it.
  if (code == EWOULDBLOCK || code == EINTR || !names_file(path, descriptor)) {
    ::close(descriptor);
    return std::nullopt;
  }
  FileLock lock(path, descriptor);
  lock.enforced_ = code == 0;
  return lock;
}

FileLock::FileLock(FileLock&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      enforced_(other.enforced_) {}

FileLock& FileLock::operator=(FileLock&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  std::swap(enforced_, other.enforced_);
  return *this;
}

FileLock::~FileLock() {
  if (descriptor_ < 0) return;
  if (names_file(path_, descriptor_)) ::unlink(path_.c_str());
  ::close(descriptor_);
}

}  // namespace bevatron
