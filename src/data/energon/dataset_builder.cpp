#include "data/energon/dataset_builder.h"

#include <random>

#include "base/error.h"
#include "data/energon/catalog.h"

namespace bevatron {
namespace {

constexpr int64_t kShardSamples = 10'000;
constexpr int64_t kShardBytes = int64_t{1} << 30;

constexpr std::string_view kSampleType = R"(sample_type:
  __module__: megatron.energon
  __class__: SimilarityInterleavedSample
)";

constexpr std::string_view kFieldMap = R"(field_map:
  images: "*"
  texts: json[conversations]
)";

// Energon's field maps cannot gather members into a list, so it gets a loader that does the same.
constexpr std::string_view kLoaderNames = R"(sample_loader: sample_loader.py:sample_loader
part_filter: sample_loader.py:part_filter
)";

constexpr std::string_view kLoader = R"(def sample_loader(raw):
    images = [value for part, value in raw.items() if part[0].isdigit()]
    return {"images": images, "texts": raw["json"]["conversations"]}


def part_filter(part):
    return True
)";

std::string shard_name(size_t split, size_t shard) {
  return fmt::format("{}-{:06}.tar", kSplitNames[split], shard);
}

Path without_last_slash(const Path& folder) {
  const Path whole = std::filesystem::absolute(folder).lexically_normal();
  return whole.has_filename() ? whole : whole.parent_path();
}

bool holds_only_a_data_set(const Path& folder) {
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (name != kMetaFolder && !name.ends_with(".tar") && !name.ends_with(".tar.idx")) return false;
  }
  return !error;
}

}  // namespace

DatasetBuilder::DatasetBuilder(const Path& folder, bool overwrite)
    : folder_(without_last_slash(folder)), staging_(folder_.string() + ".partial") {
  std::error_code ignored;
  if (exists(folder_, ignored) && !(is_directory(folder_, ignored) && is_empty(folder_, ignored))) {
    const bool is_set = exists(folder_ / kMetaFolder, ignored) && holds_only_a_data_set(folder_);
    replaces_ = overwrite && is_set;
    if (!replaces_) {
      fail("{} exists and is not an empty folder; {}, or give another --output-prefix",
           folder.string(), is_set ? "add --overwrite to replace its data set" : "remove it");
    }
  }
  if (exists(staging_, ignored) && !holds_only_a_data_set(staging_)) {
    fail("{} is in the way; move it, or give another --output-prefix", staging_.string());
  }
  remove_all(staging_, ignored);  // What a killed run left.
  create_folder(staging_ / kMetaFolder);
  copy_access(folder_, staging_);
}

DatasetBuilder::~DatasetBuilder() {
  std::error_code ignored;
  remove_all(staging_, ignored);
}

void DatasetBuilder::close_shard(Split& split) {
  if (!split.open_shard) return;
  split.open_shard->finish();
  split.counts.push_back(split.open_shard->samples());
  split.open_shard.reset();
}

void DatasetBuilder::add(size_t split, const TarSample& sample) {
  auto& [shard, counts] = splits_[split];
  if (!shard) shard.emplace(staging_ / shard_name(split, counts.size()));
  shard->add(sample);
  if (shard->samples() == kShardSamples || shard->bytes() >= kShardBytes) {
    close_shard(splits_[split]);
  }
}

void DatasetBuilder::finish() {
  std::string info = "shard_counts:\n";
  std::string parts = "exclude: []\nsplit_parts:\n";
  for (size_t split = 0; split < splits_.size(); ++split) {
    close_shard(splits_[split]);
    const std::vector<int64_t>& counts = splits_[split].counts;
    parts += fmt::format("  {}:{}\n", kSplitNames[split], counts.empty() ? " []" : "");
    for (size_t shard = 0; shard < counts.size(); ++shard) {
      info += fmt::format("  {}: {}\n", shard_name(split, shard), counts[shard]);
      parts += fmt::format("  - {}\n", shard_name(split, shard));
    }
  }
  const Path meta = staging_ / kMetaFolder;
  write_file_atomically(meta / ".info.yaml", info);
  write_file_atomically(meta / "split.yaml", parts);
  write_file_atomically(meta / "dataset.yaml", fmt::format("{}{}", kSampleType, kLoaderNames));
  write_file_atomically(meta / "sample_loader.py", kLoader);
  write_file_atomically(
      meta / kOwnDescription,
      fmt::format("format_version: {}\n{}{}", kOwnDescriptionVersion, kSampleType, kFieldMap));
  sync_folder(staging_);
  const Path replaced = fmt::format("{}.replaced-{:08x}", folder_.string(), std::random_device()());
  if (replaces_) rename_path(folder_, replaced);
  rename_path(staging_, folder_);
  sync_folder(folder_.parent_path());
  if (std::error_code ignored; replaces_) remove_all(replaced, ignored);
}

}  // namespace bevatron
