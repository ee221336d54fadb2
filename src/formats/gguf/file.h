#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "tensor/tensor.h"

// Version 3 of the GGUF container: typed keys, a list of tensors, and their aligned contents.

namespace bevatron::gguf {

/// With ggml's numbers.
enum class Encoding : uint32_t { f32 = 0, f16 = 1, q8_0 = 8, bf16 = 30 };

/// q8_0 cuts each row into blocks of so many int8 values, after an fp16 scale.
inline constexpr int64_t kQ8Block = 32;

class Metadata {
 public:
  void count(std::string_view key, int64_t value);
  void real(std::string_view key, double value);
  void flag(std::string_view key, bool value);
  void text(std::string_view key, std::string_view value);
  void texts(std::string_view key, std::span<const std::string> values);
  void integers(std::string_view key, std::span<const int32_t> values);
  void reals(std::string_view key, std::span<const float> values);

  int64_t size() const { return size_; }
  const std::string& bytes() const { return bytes_; }

 private:
  enum class Type : uint32_t { u32 = 4, i32, f32, boolean, string, array };

  void begin(std::string_view key, Type type);
  void begin_array(std::string_view key, Type element, size_t length);

  int64_t size_ = 0;
  std::string bytes_;
};

struct TensorEntry {
  std::string name;
  std::vector<int64_t> dims;  ///< The outermost first, as in PyTorch.
  Encoding encoding = Encoding::f32;
};

class FileWriter {
 public:
  /// Writes all but the tensors' contents.
  FileWriter(File& file, const Metadata& metadata, std::vector<TensorEntry> tensors);

  /// The next whole rows of the tensors, in their order: contiguous fp32. A value that its
  /// tensor's encoding cannot hold is an error.
  void append(const Tensor& rows);

 private:
  File& file_;
  std::vector<TensorEntry> tensors_;
  size_t current_ = 0;
  int64_t written_ = 0;  ///< Bytes of the current one.
  std::string encoded_;
};

}  // namespace bevatron::gguf
