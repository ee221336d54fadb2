#include "base/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <random>
#include <utility>

#include "base/error.h"
#include "base/numbers.h"

namespace bevatron {
namespace {

[[noreturn]] void fail_on(const char* verb, const Path& path, int code = errno) {
  fail("cannot {} {}: {}", verb, path.string(), system_message(code));
}

template <class Call>
ssize_t retry_interrupted(const Call& call) {
  ssize_t result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

// Process ids repeat across the hosts that share a folder, so the suffix is random.
Path temporary_name(const Path& path) {
  return fmt::format("{}.{:08x}.partial", path.string(), std::random_device()());
}

}  // namespace

File::File(Path path, int flags, const char* verb)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_on(verb, path_);
}

File File::open_for_reading(const Path& path) {
  File file(path, O_RDONLY, "read");
  struct stat status{};
  if (::fstat(file.descriptor_, &status) == 0 && S_ISDIR(status.st_mode)) {
    fail_on("read", path, EISDIR);
  }
  return file;
}

File File::create(const Path& path) { return {path, O_WRONLY | O_CREAT | O_TRUNC, "create"}; }

File File::open_for_appending(const Path& path) {
  return {path, O_WRONLY | O_CREAT | O_APPEND, "append to"};
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_on("examine", path_);
  return status.st_size;
}

int64_t File::read_some(std::span<std::byte> into) {
  const ssize_t count =
      retry_interrupted([&] { return ::read(descriptor_, into.data(), into.size()); });
  if (count < 0) fail_on("read", path_);
  return count;
}

void File::read_at(int64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count =
        retry_interrupted([&] { return ::pread(descriptor_, into.data(), into.size(), offset); });
    if (count < 0) fail_on("read", path_);
    if (count == 0) {
      fail("{} is cut short: it has {} bytes, but at least {} are needed", path_.string(), size(),
           offset + std::ssize(into));
    }
    offset += count;
    into = into.subspan(count);
  }
}

void File::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        retry_interrupted([&] { return ::write(descriptor_, bytes.data(), bytes.size()); });
    if (count < 0) fail_on("write", path_);
    bytes = bytes.subspan(count);
  }
}

void File::sync() {
  if (::fsync(descriptor_) != 0) fail_on("write", path_);
}

AtomicFile::AtomicFile(Path path)
    : path_(std::move(path)), file_(File::create(temporary_name(path_))) {
  copy_access(path_, file_.path());
}

AtomicFile::~AtomicFile() {
  if (!committed_) ::unlink(file_.path().c_str());
}

void AtomicFile::commit() {
  file_.sync();
  if (::rename(file_.path().c_str(), path_.c_str()) != 0) fail_on("create", path_);
  committed_ = true;
  sync_folder(path_.parent_path());
}

MappedFile::MappedFile(const Path& path) {
  const File file = File::open_for_reading(path);
  const auto size = static_cast<size_t>(file.size());
  if (size == 0) return;
  void* address = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (address == MAP_FAILED) fail_on("map", path);
  bytes_ = {static_cast<const std::byte*>(address), size};
}

MappedFile::MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}

MappedFile& MappedFile::operator=(MappedFile&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) ::munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
}

std::string read_file(const Path& path, int64_t max_bytes) {
  File file = File::open_for_reading(path);
  const auto check_size = [&](int64_t size) {
    if (size <= max_bytes) return;
    fail("{} is larger than the {} that a file of its kind may have; is it the right file?",
         path.string(), format_bytes(static_cast<double>(max_bytes)));
  };
  check_size(file.size());
  std::string contents;
  std::array<char, 65536> block{};
  while (const int64_t count = file.read_some(std::as_writable_bytes(std::span(block)))) {
    contents.append(block.data(), count);
    check_size(std::ssize(contents));
  }
  return contents;
}

void write_file_atomically(const Path& path, std::string_view contents) {
  AtomicFile output(path);
  output.file().write(contents);
  output.commit();
}

std::string read_start(const Path& path, int64_t bytes) {
  const File file = File::open_for_reading(path);
  std::string start(std::min(bytes, file.size()), '\0');
  file.read_at(0, std::as_writable_bytes(std::span(start)));
  return start;
}

void copy_access(const Path& from, const Path& to) {
  struct stat status{};
  if (::stat(from.c_str(), &status) != 0) return;
  // Rights that were meant for one group must not pass to another.
  const bool same_group = ::chown(to.c_str(), static_cast<uid_t>(-1), status.st_gid) == 0;
  const mode_t kept = S_ISGID | S_IRWXU | S_IRWXO | (same_group ? S_IRWXG : 0);
  ::chmod(to.c_str(), status.st_mode & kept);  // Some file systems have no modes.
}

void create_folder(const Path& folder) {
  if (folder.empty()) return;
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) fail_on("create the folder", folder, error.value());
}

void rename_path(const Path& from, const Path& to) {
  std::error_code error;
  std::filesystem::rename(from, to, error);
  if (error) fail("cannot rename {} to {}: {}", from.string(), to.string(), error.message());
}

void sync_folder(const Path& folder) {
  const int descriptor = ::open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail_on("open", folder);
  const int code = ::fsync(descriptor) == 0 ? 0 : errno;
  ::close(descriptor);
  // Some network file systems cannot sync a folder, and answer EINVAL.
  if (code != 0 && code != EINVAL) fail_on("write", folder, code);
}

}  // namespace bevatron
