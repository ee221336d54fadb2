// Compares the order of samples with values made by Megatron's own code.

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <numeric>
#include <sstream>

#include "base/json.h"
#include "data/datasets.h"
#include "data/microbatch.h"
#include "data/order/shuffle.h"
#include "data/sources/text_source.h"
#include "support/files.h"
#include "support/process.h"

namespace bevatron::test {
namespace {

using Flags = std::map<std::string, std::vector<std::string>>;

Flags parse_flags(const std::string& line) {
  Flags flags;
  std::istringstream words(line);
  std::string flag;
  for (std::string word; words >> word;) {
    if (word.starts_with("--")) {
      flags[flag = word];
    } else {
      flags[flag].push_back(word);
    }
  }
  return flags;
}

Blend parse_blend(const std::vector<std::string>& words) {
  Blend blend;
  for (const std::string& word : words) {
    if (word[0] <= '9') {
      blend.weights.push_back(std::stod(word));
    } else {
      blend.prefixes.push_back(shared_path("reference/core") / word);
    }
  }
  return blend;
}

PretrainingDataConfig make_config(Flags flags, int dp_size) {
  PretrainingDataConfig config{{.seq_length = std::stoi(flags["--seq-length"][0]),
                                .order = {.cyclic = flags.contains("--dataloader-type"),
                                          .sharded = !flags.contains("--no-data-sharding"),
                                          .micro_batch = std::stoi(flags["--micro-batch-size"][0]),
                                          .dp_size = dp_size},
                                .vocab_size = 257,
                                .eod = 256,
                                .eod_mask_loss = flags.contains("--eod-mask-loss"),
                                .reset_position_ids = flags.contains("--reset-position-ids")},
                               {.blend = parse_blend(flags["--data-path"]),
                                .part_blends = {parse_blend(flags["--train-data-path"]),
                                                parse_blend(flags["--valid-data-path"])},
                                .deepspeed_rounding = flags.contains("--deepspeed")}};
  if (flags.contains("--seed")) config.seed = std::stoi(flags["--seed"][0]);
  if (flags.contains("--split")) {
    char comma = 0;
    std::istringstream(flags["--split"][0]) >> config.split[0] >> comma >> config.split[1] >>
        comma >> config.split[2];
  }
  return config;
}

int64_t batch_size(const Flags& flags, int64_t consumed) {
  const int64_t full = std::stoi(flags.at("--global-batch-size")[0]);
  if (!flags.contains("--rampup-batch-size")) return full;
  const auto& ramp = flags.at("--rampup-batch-size");
  const int64_t start = std::stoi(ramp[0]);
  const int64_t step = std::stoi(ramp[1]);
  return std::min(full, start + step * (consumed * ((full - start) / step) / std::stoi(ramp[2])));
}

/// The rows that the ranks get, ordered by microbatch, rank and place.
std::vector<Ids> global_batch(const BatchSource& source, const PretrainingDataConfig& config,
                              int64_t first, int64_t size) {
  const int64_t micro_batch = config.order.micro_batch;
  const int dp_size = config.order.dp_size;
  std::vector<Ids> rows(size);
  for (int rank = 0; rank < dp_size; ++rank) {
    int64_t row = rank * micro_batch;
    for (const Microbatch& batch :
         load_microbatches(source, {first, size, micro_batch, rank, dp_size})) {
      for (int64_t at = 0; at < batch.token_count(); at += config.seq_length, ++row) {
        const auto labels = batch.labels.begin() + at;
        rows[row] = {batch.tokens[at]};
        rows[row].insert(rows[row].end(), labels, labels + config.seq_length);
        EXPECT_TRUE(std::equal(rows[row].begin(), rows[row].end() - 1, batch.tokens.begin() + at));
      }
      row += (dp_size - 1) * micro_batch;
    }
  }
  return rows;
}

std::string sha256(const std::vector<Ids>& rows) {
  std::string bytes;
  for (const Ids& row : rows)
    bytes.append(reinterpret_cast<const char*>(row.data()), 4 * row.size());
  const TempFolder folder;
  folder.write("rows", bytes);
  return run("sha256sum rows", folder.path()).out.substr(0, 64);
}

void check_case(const Json& expected, const Path& cache_folder) {
  SCOPED_TRACE(expected.at("name").get<std::string>());
  const Flags flags = parse_flags(expected.at("flags"));
  PretrainingDataConfig config = make_config(flags, expected.at("data_parallel_size"));
  config.cache_folder = cache_folder;
  const PerPart<int64_t> requested = expected.at("requested_samples");
  const auto [train, valid, test] = open_pretraining_data(config, requested, {});
  EXPECT_EQ(test == nullptr, expected.at("dataset_lengths").at(2).is_null());

  std::vector<Ids> all;
  std::vector<Ids> rows;
  for (int iteration = 0; iteration < expected.at("train_iters"); ++iteration) {
    rows = global_batch(*train, config, std::ssize(all), batch_size(flags, std::ssize(all)));
    if (iteration < 3) {
      EXPECT_TRUE(expected.at("train_batches").at(iteration) == rows) << iteration;
    }
    all.insert(all.end(), rows.begin(), rows.end());
  }
  EXPECT_TRUE(expected.at("train_last_batch") == rows);
  EXPECT_EQ(sha256(all), expected.at("train_sha256").get<std::string>());
  EXPECT_TRUE(expected.at("valid_first_batch") ==
              global_batch(*valid, config, 0, std::ssize(rows)));
  EXPECT_EQ(sha256(global_batch(*valid, config, 0, requested[1])),
            expected.at("valid_sha256").get<std::string>());

  for (size_t row = 0; row < expected.value("first_batch_loss_mask", Json::array()).size(); ++row) {
    const Sample sample = train->sample(static_cast<int64_t>(row));
    EXPECT_TRUE(expected.at("first_batch_loss_mask").at(row) == sample.loss_mask);
    EXPECT_TRUE(expected.at("first_batch_position_ids").at(row) == sample.positions);
  }
}

TEST(ReferenceOrder, EveryCaseMatchesWithoutACacheAndThroughOneThatAllShare) {
  SKIP_WITHOUT_SHARED();
  const Json cases = read_json_file(shared_path("reference/core/samples.json"));
  ASSERT_FALSE(cases.empty());
  const TempFolder cache;
  for (const Path& folder : {Path(), cache.path(), cache.path()}) {
    for (const Json& expected : cases) check_case(expected, folder);
  }
}

TEST(ReferenceOrder, ShufflesMatchNumpyAndTorch) {
  SKIP_WITHOUT_SHARED();
  const Json cases = read_json_file(shared_path("reference/core/rng.json"));
  ASSERT_FALSE(cases.empty());
  for (const Json& expected : cases) {
    NumpyShuffler shuffler(expected.at("seed"));
    for (const char* name : {"numpy_shuffle", "numpy_second_shuffle"}) {
      std::vector<uint32_t> values(expected.at("n").get<size_t>());
      std::iota(values.begin(), values.end(), 0U);
      shuffler.shuffle(values);
      EXPECT_TRUE(expected.at(name) == values) << name;
    }
    EXPECT_TRUE(expected.at("torch_randperm") ==
                torch_permutation(expected.at("n"), expected.at("seed")));
  }
}

}  // namespace
}  // namespace bevatron::test
