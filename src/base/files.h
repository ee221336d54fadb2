#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace bevatron {

using Path = std::filesystem::path;

/// An open file. Every failure throws an Error that names the path.
class File {
 public:
  static File open_for_reading(const Path& path);
  /// Creates the file, or empties it.
  static File create(const Path& path);
  static File open_for_appending(const Path& path);

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const Path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  int64_t size() const;

  /// Reads from the current position; returns 0 only at the end. Works on pipes.
  int64_t read_some(std::span<std::byte> into);
  /// Fills all of `into`, or reports that the file is cut short. Thread-safe.
  void read_at(int64_t offset, std::span<std::byte> into) const;
  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  /// Returns once the contents are on stable storage.
  void sync();

 private:
  File(Path path, int flags, const char* verb);

  Path path_;
  int descriptor_ = -1;
};

/// A file that appears under its name only when complete. Without commit() nothing is left behind.
/// It takes over the mode and group of a file that it replaces.
class AtomicFile {
 public:
  explicit AtomicFile(Path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  File& file() { return file_; }
  void commit();

 private:
  Path path_;
  File file_;
  bool committed_ = false;
};

/// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);
  MappedFile(MappedFile&& other) noexcept;
  MappedFile& operator=(MappedFile&& other) noexcept;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }

 private:
  std::span<const std::byte> bytes_;
};

/// The file's bytes; refuses a file of more than `max_bytes`.
std::string read_file(const Path& path, int64_t max_bytes);
/// The first `bytes` of the file, or all of a shorter one.
std::string read_start(const Path& path, int64_t bytes);
void write_file_atomically(const Path& path, std::string_view contents);
/// Gives `to` the mode and group of `from`, if that exists.
void copy_access(const Path& from, const Path& to);
/// Creates the folder and its parents where missing. An empty path means the current folder.
void create_folder(const Path& folder);
void rename_path(const Path& from, const Path& to);
/// Makes the creations and renames inside `folder` durable.
void sync_folder(const Path& folder);

}  // namespace bevatron
