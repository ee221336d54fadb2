// The batches that Megatron's own loaders produced, against `bevatron batches` with the same flags.

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "config/flags/words.h"
#include "support/process.h"

namespace bevatron {
namespace {

using Rows = std::vector<std::vector<int32_t>>;

/// One part of one case, as the command prints it.
struct Printed {
  std::vector<Rows> batches;  ///< A row is its tokens and then its last label.
  Json first;
};

Printed print_batches(const std::string& flags, const Path& folder) {
  const test::Outcome outcome = test::run(
      "bevatron batches --json --num-layers 2 --hidden-size 32 --num-attention-heads 4 "
      "--max-position-embeddings 1024 --tokenizer-type GPT2BPETokenizer --vocab-file "
      "byte-vocab.json --merge-file byte-merges.txt --num-workers 0 " +
          flags,
      folder);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  Printed printed;
  for (const std::string_view line : split_words(outcome.out, "\n")) {
    const Json batch = Json::parse(line);
    if (printed.batches.empty()) printed.first = batch;
    Rows& rows = printed.batches.emplace_back(batch["tokens"].get<Rows>());
    const auto labels = batch["labels"].get<Rows>();
    for (size_t row = 0; row < rows.size(); ++row) {
      rows[row].push_back(labels[row].back());
      EXPECT_TRUE(std::equal(labels[row].begin(), labels[row].end(), rows[row].begin() + 1));
    }
    EXPECT_EQ(batch["iteration"].get<size_t>(), printed.batches.size());
  }
  return printed;
}

std::string sha256_of(const Printed& printed, const test::TempFolder& folder) {
  File file = File::create(folder / "rows");
  for (const Rows& batch : printed.batches) {
    for (const std::vector<int32_t>& row : batch) file.write(std::as_bytes(std::span(row)));
  }
  return test::run("sha256sum rows", folder.path()).out.substr(0, 64);
}

TEST(ReferenceSamples, EveryCaseMatches) {
  SKIP_WITHOUT_SHARED();
  const Path core = test::shared_path("reference/core");
  const test::TempFolder folder;
  for (const auto& file : std::filesystem::directory_iterator(core)) {
    std::filesystem::create_symlink(std::filesystem::absolute(file),
                                    folder / file.path().filename());
  }
  const Json cases = read_json_file(core / "samples.json");
  ASSERT_FALSE(cases.empty());
  for (const Json& reference : cases) {
    SCOPED_TRACE(reference["name"].get<std::string>());
    if (reference.contains("ds_json")) folder.write("ds.json", reference["ds_json"].dump());
    const std::string flags = reference["flags"].get<std::string>() + " --world-size " +
                              std::to_string(reference.value("data_parallel_size", 1));

    const Printed train = print_batches(flags, folder.path());
    ASSERT_EQ(train.batches.size(), reference["train_iters"].get<size_t>());
    EXPECT_EQ(std::vector(train.batches.begin(), train.batches.begin() + 3),
              reference["train_batches"].get<std::vector<Rows>>());
    EXPECT_EQ(train.batches.back(), reference["train_last_batch"].get<Rows>());
    EXPECT_EQ(sha256_of(train, folder), reference["train_sha256"].get<std::string>());
    if (reference.contains("first_batch_loss_mask")) {
      EXPECT_TRUE(train.first["loss_mask"] == reference["first_batch_loss_mask"]);
      EXPECT_TRUE(train.first["position_ids"] == reference["first_batch_position_ids"]);
    }

    const Printed valid = print_batches(flags + " --part valid", folder.path());
    ASSERT_FALSE(valid.batches.empty());
    EXPECT_EQ(valid.batches.front(), reference["valid_first_batch"].get<Rows>());
    EXPECT_EQ(sha256_of(valid, folder), reference["valid_sha256"].get<std::string>());
  }
}

}  // namespace
}  // namespace bevatron
