#include "data/multimodal/loader_record.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "data/energon/catalog.h"

namespace bevatron {
namespace {

constexpr int kFormatVersion = 1;

Path record_path(const ImageData& data, int64_t iteration) {
  return data.loader_folder / fmt::format("iter_{:07}", iteration) / "train_dataloader.json";
}

/// All that the order depends on besides the seed. Data that has only moved stays the same.
Json describe_blend(const ImageData& data) {
  Json blend = Json::array();
  for (const DatasetEntry& entry : read_catalog(data.path, kSplitNames[0])) {
    int64_t samples = 0;
    for (const ShardEntry& shard : entry.shards) {
      samples += shard.samples - std::ssize(shard.excluded);
    }
    blend.push_back(
        {{"samples", samples}, {"shards", entry.shards.size()}, {"weight", entry.weight}});
  }
  return blend;
}

}  // namespace

void save_loader_record(const ImageData& data, int64_t iteration, int64_t consumed_samples) {
  if (data.loader_folder.empty()) return;
  const Path path = record_path(data, iteration);
  const Json record{{"format_version", kFormatVersion},
                    {"consumed_samples", consumed_samples},
                    {"blend", describe_blend(data)}};
  create_folder(path.parent_path());
  write_file_atomically(path, record.dump(2) + "\n");
}

void check_loader_record(const ImageData& data, int64_t iteration) {
  const Path path = record_path(data, iteration);
  if (std::error_code ignored; data.loader_folder.empty() || !exists(path, ignored)) return;
  const Json blend = describe_blend(data);
  try {
    constexpr int64_t kMaxRecordBytes = int64_t{128} << 20;
    const Json record = read_json_file(path, kMaxRecordBytes);
    if (!record.contains("blend") || !record.contains("format_version") ||
        record["format_version"] != kFormatVersion) {
      fail("{} is not a record of format_version {}", path.string(), kFormatVersion);
    }
    if (record["blend"] == blend) return;
  } catch (const Error& error) {
    fail("{}, so a change of the run's data cannot be ruled out; add --new-data to go on",
         error.what());
  }
  fail<UsageError>(
      "the data sets or weights of {} differ from those in {}; give the run its own data, or add "
      "--new-data to go on with these",
      data.path.string(), path.string());
}

}  // namespace bevatron
