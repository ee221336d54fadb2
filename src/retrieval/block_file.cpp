#include "retrieval/block_file.h"

#include <cstdlib>
#include <memory>

namespace bevatron::retrieval {
namespace {

std::string key_text(uint64_t key) { return fmt::format("{:016x}", key); }

/// One name for each file, so that the next attempt replaces what a killed one left.
Path prepare_partial(const Path& path) {
  create_folder(path.parent_path());
  return Path(path) += ".partial";
}

}  // namespace

void check_format_version(const Path& file, int64_t version) {
  if (version == kFormatVersion) return;
  fail("{} has format version {}, but this bevatron reads only {}; upgrade it, or build anew",
       file.string(), version, kFormatVersion);
}

void fail_damaged(const Path& file, std::string_view fault) {
  fail("{} is damaged: {}; delete it and run `bevatron retro build` and `query` again",
       file.string(), fault);
}

Path block_path(const Path& folder, int64_t first) {
  return folder / fmt::format("{:012}.safetensors", first);
}

BlockWriter::BlockWriter(Path path, uint64_t key, std::vector<SafetensorsEntry> entries)
    : path_(std::move(path)),
      partial_(prepare_partial(path_)),
      writer_(partial_, std::move(entries),
              {{"format_version", std::to_string(kFormatVersion)}, {"key", key_text(key)}}) {}

BlockWriter::~BlockWriter() {
  std::error_code ignored;
  std::filesystem::remove(partial_, ignored);
}

void BlockWriter::commit() {
  writer_.finish();
  std::filesystem::rename(partial_, path_);
  sync_folder(path_.parent_path());
}

Tensor map_table(const Path& path, uint64_t key, std::string_view name, DType dtype, Shape shape) {
  const auto file = std::make_shared<MappedFile>(path);
  const SafetensorsReader reader = [&] {
    try {
      return SafetensorsReader(path);
    } catch (const Error& error) {
      fail_damaged(path, error.what());
    }
  }();
  SafetensorsMetadata metadata = reader.metadata();
  check_format_version(path, std::strtoll(metadata["format_version"].c_str(), nullptr, 10));
  if (metadata["key"] != key_text(key)) fail_damaged(path, "it was made for another database");
  const SafetensorsEntry* entry = reader.find(name);
  if (entry != nullptr && shape.rows < 0) shape.rows = entry->shape().rows;
  if (entry == nullptr || entry->dtype != dtype || entry->shape() != shape ||
      entry->offset % size_of(dtype) != 0 ||
      entry->offset + entry->byte_count() > std::ssize(file->bytes())) {
    fail_damaged(path, fmt::format("it has no table `{}` of the right size", name));
  }
  return {file, const_cast<std::byte*>(file->bytes().data() + entry->offset), dtype, shape};
}

}  // namespace bevatron::retrieval
