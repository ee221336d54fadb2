#include "retrieval/neighbour_set.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/numbers.h"
#include "checkpoint/json_fields.h"
#include "checkpoint/native/checksum.h"
#include "data/order/part_files.h"
#include "retrieval/block_file.h"

namespace bevatron::retrieval {
namespace {

constexpr int64_t kNamingSamples = 16;

Path description_in(const Path& folder) { return folder / "set.json"; }

NeighbourSet read_set(const Path& folder) {
  const JsonField file = JsonField::read(description_in(folder));
  check_format_version(description_in(folder), file["format_version"].as<int64_t>());
  return {.folder = folder,
          .database = file["database"].as<uint64_t>(),
          .search = file["search"].as<uint64_t>(),
          .order = file["order"].as<std::string>(),
          .chunks_per_sample = file["chunks_per_sample"].integer_in(1, kMaxSetting),
          .width = file["width"].integer_in(1, kMaxSetting),
          .samples_per_block = file["samples_per_block"].integer_in(1, kMaxSetting),
          .samples = file["samples"].integer_in(0, kMaxElements)};
}

}  // namespace

int64_t sample_checksum(const Sample& sample) {
  return static_cast<int64_t>(checksum_of(std::as_bytes(std::span(sample.tokens))));
}

Path NeighbourSet::folder_for(const Project& project, Part part, const BatchSource& source) {
  RandomKey key;
  for (int64_t number = 0; number < kNamingSamples; ++number) {
    key = key.with(sample_checksum(source.sample(number)));
  }
  return project.neighbours() / fmt::format("{}-{:016x}", part_name(part), key.value);
}

std::vector<NeighbourSet> NeighbourSet::list(const Project& project, Part part) {
  std::vector<NeighbourSet> sets;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(project.neighbours(), absent)) {
    const Path& folder = entry.path();
    if (folder.filename().string().starts_with(part_name(part)) &&
        std::filesystem::exists(description_in(folder))) {
      sets.push_back(read_set(folder));
    }
  }
  std::ranges::sort(sets, std::greater{}, [](const NeighbourSet& set) {
    return std::filesystem::last_write_time(description_in(set.folder));
  });
  return sets;
}

void NeighbourSet::write_description() const {
  const OrderedJson json{{"format_version", kFormatVersion},
                         {"database", database},
                         {"search", search},
                         {"order", order},
                         {"chunks_per_sample", chunks_per_sample},
                         {"width", width},
                         {"samples_per_block", samples_per_block},
                         {"samples", samples}};
  write_file_atomically(description_in(folder), json_text(json, JsonSpacing::lines) + "\n");
}

Path NeighbourSet::block_file(int64_t sample) const {
  return block_path(folder, sample - sample % samples_per_block);
}

NeighbourBlock NeighbourSet::read_block(int64_t sample) const {
  const Path path = block_file(sample);
  if (!std::filesystem::exists(path)) {
    fail("{} is missing; run `bevatron retro query` again", path.string());
  }
  const Tensor checksums = map_table(path, search, "samples", DType::i64, {-1});
  if (checksums.rows() <= sample % samples_per_block) fail_damaged(path, "it lacks samples");
  return {checksums, map_table(path, search, "neighbours", DType::i64,
                               {checksums.rows() * chunks_per_sample, width})
                         .reshape({checksums.rows(), chunks_per_sample * width})};
}

void NeighbourSet::write_block(int64_t first_sample, const NeighbourBlock& block) const {
  const int64_t rows = block.samples.rows();
  BlockWriter writer(block_file(first_sample), search,
                     {{"samples", DType::i64, {rows}},
                      {"neighbours", DType::i64, {rows, chunks_per_sample, width}}});
  writer.append(block.samples);
  writer.append(block.ids);
  writer.commit();
}

std::string describe_order(const PretrainingDataConfig& data, int64_t samples) {
  std::string names;
  for (const Path& prefix : prefixes_of(data)) names += " " + prefix.filename().string();
  return fmt::format("{} samples of{} with --seed {} --seq-length {} --split {},{},{}{}",
                     format_count(samples), names, data.seed, data.seq_length, data.split[0],
                     data.split[1], data.split[2],
                     data.order.cyclic ? " --dataloader-type cyclic" : "");
}

std::vector<Path> prefixes_of(const PretrainingDataConfig& data) {
  std::vector<Path> prefixes = data.blend.prefixes;
  for (const Blend& blend : data.part_blends) {
    prefixes.insert(prefixes.end(), blend.prefixes.begin(), blend.prefixes.end());
  }
  return prefixes;
}

}  // namespace bevatron::retrieval
