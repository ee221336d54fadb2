#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "tensor/tensor.h"

namespace bevatron {

/// An array of any rank as a matrix: a vector is one column, and otherwise the last dimension
/// gives the columns and all others the rows.
Shape matrix_shape(std::span<const int64_t> dims);

struct SafetensorsEntry {
  std::string name;
  DType dtype = DType::f32;  ///< BOOL reads as u8.
  std::vector<int64_t> dims;
  int64_t offset = 0;  ///< From the start of the file; a writer fills it in.

  Shape shape() const { return matrix_shape(dims); }
  int64_t byte_count() const { return shape().count() * size_of(dtype); }
};

using SafetensorsMetadata = std::map<std::string, std::string, std::less<>>;

/// Checks the header against the file's size on opening; tensors are read on request.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const Path& path);

  /// In the order of their names.
  const std::vector<SafetensorsEntry>& entries() const { return entries_; }
  const SafetensorsMetadata& metadata() const { return metadata_; }
  const SafetensorsEntry* find(std::string_view name) const;

  /// The whole tensor in host memory, as stored. An absent one is an error that names it.
  Tensor read(std::string_view name) const;

 private:
  File file_;
  std::vector<SafetensorsEntry> entries_;
  SafetensorsMetadata metadata_;
};

/// The bytes that start a file of `entries`, whose data follow in order. Fills in their offsets.
std::string safetensors_header(std::span<SafetensorsEntry> entries,
                               const SafetensorsMetadata& metadata = {});

/// Writes tensors that are declared first and then arrive in that order, whole or in runs of rows.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const Path& path, std::vector<SafetensorsEntry> entries,
                    const SafetensorsMetadata& metadata = {});

  const std::string& header() const { return header_; }
  /// As declared, with their offsets.
  const std::vector<SafetensorsEntry>& entries() const { return entries_; }

  /// The next elements of the current entry, in its type, from host memory that may be strided.
  void append(const Tensor& values);
  /// Returns once the complete file is on stable storage.
  void finish();

 private:
  void skip_complete_entries();

  File file_;
  std::vector<SafetensorsEntry> entries_;
  std::string header_;
  size_t current_ = 0;
  int64_t position_ = 0;
  int64_t sent_to_disk_ = 0;
};

}  // namespace bevatron
