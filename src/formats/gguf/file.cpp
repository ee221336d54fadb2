#include "formats/gguf/file.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <ranges>

#include "base/error.h"
#include "base/numbers.h"
#include "tensor/float_formats.h"

namespace bevatron::gguf {
namespace {

constexpr uint32_t kContainerVersion = 3;
constexpr int64_t kAlignment = 32;
constexpr int64_t kQ8BlockBytes = sizeof(uint16_t) + kQ8Block;

template <class Value>
void put(std::string& bytes, Value value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

void put_text(std::string& bytes, std::string_view text) {
  put<uint64_t>(bytes, text.size());
  bytes += text;
}

int64_t encoded_size(int64_t elements, Encoding encoding) {
  if (encoding == Encoding::q8_0) return elements / kQ8Block * kQ8BlockBytes;
  return elements * (encoding == Encoding::f32 ? 4 : 2);
}

int64_t encoded_size(const TensorEntry& tensor) {
  return encoded_size(
      std::accumulate(tensor.dims.begin(), tensor.dims.end(), int64_t{1}, std::multiplies()),
      tensor.encoding);
}

uint16_t checked_f16(float value, std::string_view tensor) {
  const auto bits = static_cast<uint16_t>(kF16.from_float(value));
  if (!std::isfinite(kF16.to_float(bits))) {
    fail("{} has values beyond the range of fp16; convert with --dtype bf16 instead", tensor);
  }
  return bits;
}

void encode_q8(std::span<const float> block, std::string_view tensor, char* into) {
  float largest = 0;
  for (const float value : block) {
    if (!std::isfinite(value)) fail("{} has values that are not finite", tensor);
    largest = std::max(largest, std::abs(value));
  }
  const float step = largest / 127;
  const uint16_t scale = checked_f16(step, tensor);
  std::memcpy(into, &scale, sizeof(scale));
  const float per_step = scale != 0 ? 1 / step : 0;
  std::ranges::transform(block, into + sizeof(scale), [&](float value) {
    return static_cast<char>(std::lround(value * per_step));
  });
}

void encode(std::span<const float> values, const TensorEntry& tensor, char* into) {
  if (tensor.encoding == Encoding::f32) {
    std::memcpy(into, values.data(), values.size_bytes());
  } else if (tensor.encoding == Encoding::q8_0) {
    for (size_t first = 0; first < values.size(); first += kQ8Block, into += kQ8BlockBytes)
      encode_q8(values.subspan(first, kQ8Block), tensor.name, into);
  } else {
    for (const float value : values) {
      const uint16_t bits = tensor.encoding == Encoding::bf16 ? float_to_bf16(value)
                                                              : checked_f16(value, tensor.name);
      std::memcpy(into, &bits, sizeof(bits));
      into += sizeof(bits);
    }
  }
}

}  // namespace

void Metadata::begin(std::string_view key, Type type) {
  ++size_;
  put_text(bytes_, key);
  put(bytes_, type);
}

void Metadata::begin_array(std::string_view key, Type element, size_t length) {
  begin(key, Type::array);
  put(bytes_, element);
  put<uint64_t>(bytes_, length);
}

void Metadata::count(std::string_view key, int64_t value) {
  if (value > UINT32_MAX) fail("GGUF cannot hold {} as its {}", value, key);
  begin(key, Type::u32);
  put(bytes_, static_cast<uint32_t>(value));
}

void Metadata::real(std::string_view key, double value) {
  begin(key, Type::f32);
  put(bytes_, static_cast<float>(value));
}

void Metadata::flag(std::string_view key, bool value) {
  begin(key, Type::boolean);
  put(bytes_, value);
}

void Metadata::text(std::string_view key, std::string_view value) {
  begin(key, Type::string);
  put_text(bytes_, value);
}

void Metadata::texts(std::string_view key, std::span<const std::string> values) {
  begin_array(key, Type::string, values.size());
  for (const std::string& value : values) put_text(bytes_, value);
}

void Metadata::integers(std::string_view key, std::span<const int32_t> values) {
  begin_array(key, Type::i32, values.size());
  for (const int32_t value : values) put(bytes_, value);
}

void Metadata::reals(std::string_view key, std::span<const float> values) {
  begin_array(key, Type::f32, values.size());
  for (const float value : values) put(bytes_, value);
}

FileWriter::FileWriter(File& file, const Metadata& metadata, std::vector<TensorEntry> tensors)
    : file_(file), tensors_(std::move(tensors)) {
  std::string header = "GGUF";
  put(header, kContainerVersion);
  put<uint64_t>(header, tensors_.size());
  put(header, metadata.size());
  header += metadata.bytes();
  int64_t offset = 0;
  for (const TensorEntry& tensor : tensors_) {
    put_text(header, tensor.name);
    put(header, static_cast<uint32_t>(tensor.dims.size()));
    for (const int64_t size : tensor.dims | std::views::reverse) put(header, size);
    put(header, tensor.encoding);
    put(header, offset);
    offset += round_up(encoded_size(tensor), kAlignment);
  }
  header.resize(round_up(std::ssize(header), kAlignment));
  file_.write(header);
}

void FileWriter::append(const Tensor& rows) {
  const TensorEntry& tensor = tensors_.at(current_);
  encoded_.resize(encoded_size(rows.count(), tensor.encoding));
  encode(rows.values<float>(), tensor, encoded_.data());
  written_ += std::ssize(encoded_);
  require(written_ <= encoded_size(tensor), "rows run past their GGUF tensor");
  if (written_ == encoded_size(tensor)) {
    encoded_.append(round_up(written_, kAlignment) - written_, '\0');
    written_ = 0;
    ++current_;
  }
  file_.write(encoded_);
}

}  // namespace bevatron::gguf
