#include "checkpoint/safetensors.h"

#include <nlohmann/json.hpp>

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "base/numbers.h"
#include "checkpoint/json_fields.h"
#include "checkpoint/rectangles.h"
#include "tensor/host.h"

namespace bevatron {
namespace {

static_assert(std::endian::native == std::endian::little, "checkpoint files are little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr int64_t kWriteBehindBytes = 8 << 20;
constexpr std::string_view kMetadataKey = "__metadata__";

using TypeName = std::pair<std::string_view, DType>;
constexpr auto kTypeNames = std::to_array<TypeName>({{"F32", DType::f32},
                                                     {"BF16", DType::bf16},
                                                     {"F16", DType::f16},
                                                     {"F8_E4M3", DType::e4m3},
                                                     {"F8_E5M2", DType::e5m2},
                                                     {"F64", DType::f64},
                                                     {"I32", DType::i32},
                                                     {"I64", DType::i64},
                                                     {"U8", DType::u8},
                                                     {"F8_E8M0", DType::u8},  // Only as scales.
                                                     {"BOOL", DType::u8}});

SafetensorsEntry parse_entry(const std::string& name, const JsonField& fields, int64_t data_start) {
  SafetensorsEntry entry{.name = name};
  const JsonField type = fields["dtype"];
  const auto* known = std::ranges::find(kTypeNames, type.as<std::string>(), &TypeName::first);
  if (known == kTypeNames.end()) type.refuse("that type is not supported; use unquantized weights");
  entry.dtype = known->second;

  for (const JsonField& dim : fields["shape"].items()) entry.dims.push_back(dim.as<int64_t>());
  if (!element_count(entry.dims)) fields["shape"].refuse("no tensor can have that shape");

  const std::vector<JsonField> ends = fields["data_offsets"].items();
  if (ends.size() != 2 ||
      ends[1].integer_in(0, kMaxElements) - ends[0].integer_in(0, kMaxElements) !=
          entry.byte_count()) {
    fields["data_offsets"].refuse(fmt::format("its shape needs {} bytes", entry.byte_count()));
  }
  entry.offset = data_start + ends[0].as<int64_t>();
  return entry;
}

}  // namespace

Shape matrix_shape(std::span<const int64_t> dims) {
  if (dims.size() <= 1) return {dims.empty() ? 1 : dims[0]};
  Shape shape{1, dims.back()};
  for (const int64_t dim : dims.first(dims.size() - 1)) shape.rows *= dim;
  return shape;
}

SafetensorsReader::SafetensorsReader(const Path& path) : file_(File::open_for_reading(path)) {
  const int64_t file_size = file_.size();
  int64_t length = 0;
  file_.read_at(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length < 2 || length > std::min(kMaxHeaderBytes, file_size - kLengthBytes)) {
    fail(
        "{} does not start with a safetensors header; is it an unfinished download or a Git LFS "
        "pointer?",
        path.string());
  }
  std::string text(length, ' ');
  file_.read_at(kLengthBytes, std::as_writable_bytes(std::span(text)));

  for (const auto& [name, fields] :
       JsonField::parse(text, "the header of " + path.string()).members()) {
    if (name == kMetadataKey) {
      for (const auto& [key, value] : fields.members()) metadata_[key] = value.as<std::string>();
      continue;
    }
    const SafetensorsEntry& entry =
        entries_.emplace_back(parse_entry(name, fields, kLengthBytes + length));
    if (entry.offset + entry.byte_count() > file_size) {
      fail("{} is cut short: it has {} bytes, but {} ends at {}", path.string(), file_size, name,
           entry.offset + entry.byte_count());
    }
  }
}

const SafetensorsEntry* SafetensorsReader::find(std::string_view name) const {
  const auto entry = std::ranges::lower_bound(entries_, name, std::less(), &SafetensorsEntry::name);
  return entry != entries_.end() && entry->name == name ? &*entry : nullptr;
}

Tensor SafetensorsReader::read(std::string_view name) const {
  const SafetensorsEntry* entry = find(name);
  if (entry == nullptr) fail("{} has no tensor {}", file_.path().string(), name);
  Tensor values = Tensor::on_host(entry->dtype, entry->shape());
  file_.read_at(entry->offset, values.bytes());
  return values;
}

std::string safetensors_header(std::span<SafetensorsEntry> entries,
                               const SafetensorsMetadata& metadata) {
  std::vector<std::pair<std::string, OrderedJson>> members;
  if (!metadata.empty()) members.emplace_back(kMetadataKey, metadata);
  int64_t end = 0;
  for (SafetensorsEntry& entry : entries) {
    entry.offset = std::exchange(end, end + entry.byte_count());
    members.emplace_back(
        entry.name,
        OrderedJson{{"dtype", std::ranges::find(kTypeNames, entry.dtype, &TypeName::second)->first},
                    {"shape", entry.dims},
                    {"data_offsets", {entry.offset, end}}});
  }
  std::string text = json_text(OrderedJson::object_t(members.begin(), members.end()));
  const int64_t length = round_up(kLengthBytes + std::ssize(text), 64) - kLengthBytes;
  text.resize(length, ' ');
  for (SafetensorsEntry& entry : entries) entry.offset += kLengthBytes + length;
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

SafetensorsWriter::SafetensorsWriter(const Path& path, std::vector<SafetensorsEntry> entries,
                                     const SafetensorsMetadata& metadata)
    : file_(File::create(path)),
      entries_(std::move(entries)),
      header_(safetensors_header(entries_, metadata)),
      position_(std::ssize(header_)) {
  file_.write(header_);
  skip_complete_entries();
}

void SafetensorsWriter::skip_complete_entries() {
  while (current_ < entries_.size() &&
         position_ == entries_[current_].offset + entries_[current_].byte_count()) {
    ++current_;
  }
}

void SafetensorsWriter::append(const Tensor& values) {
  if (values.count() == 0) return;
  require(current_ < entries_.size(), "more tensors than declared");
  const SafetensorsEntry& entry = entries_[current_];
  require(values.dtype() == entry.dtype &&
              position_ + values.byte_count() <= entry.offset + entry.byte_count(),
          "a tensor differs from its declaration");
  if (values.contiguous()) {
    file_.write(values.bytes());
  } else {
    RunBuffer buffer;
    const int64_t step = rows_per_run(values.shape(), values.dtype());
    for (int64_t row = 0; row < values.rows(); row += step) {
      const Tensor run = values.slice_rows(row, std::min(step, values.rows() - row));
      const Tensor packed = buffer.take(run.dtype(), run.shape());
      copy_on_host(run, packed);
      file_.write(packed.bytes());
    }
  }
  position_ += values.byte_count();
  skip_complete_entries();

  // Only a hint: the disk works while later tensors are prepared, and finish() reports its errors.
  const int64_t ready = position_ / kWriteBehindBytes * kWriteBehindBytes;
  if (ready > sent_to_disk_) {
    ::sync_file_range(file_.descriptor(), sent_to_disk_, ready - sent_to_disk_,
                      SYNC_FILE_RANGE_WRITE);
    sent_to_disk_ = ready;
  }
}

void SafetensorsWriter::finish() {
  require(current_ == entries_.size(), "fewer tensors than declared");
  file_.sync();
}

}  // namespace bevatron
