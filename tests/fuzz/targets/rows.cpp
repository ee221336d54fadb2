#include "base/error.h"
#include "data/corpus/chunk_encoder.h"
#include "data/rows/data_folder.h"
#include "data/rows/row_file.h"
#include "fuzz/target.h"

namespace bevatron::test {
namespace {

/// Takes every row as JSON, and then as `preprocess` does.
FuzzTarget rows_target(std::string name, const Path& file, std::vector<std::string> seeds) {
  return {std::move(name), std::move(seeds), [file](std::string_view input) {
            replace_file(file, input);
            const RowOptions options;
            const std::unique_ptr<RowFile> rows = open_rows(file, options);
            int64_t count = 0;
            // A column of nulls can claim any length in a few bytes.
            while (const std::unique_ptr<RowChunk> chunk = rows->next()) {
              chunk->for_each([&](int64_t row) { chunk->json(row); });
              count += chunk->size();
              if (count > 100'000) return;
            }
            encode_corpus({file}, {.workers = 1}, *make_tokenizer({}), {}, [](const auto&) {});
          }};
}

}  // namespace

std::vector<FuzzTarget> row_targets(const Path& scratch) {
  const auto table = [](const char* name) { return bytes_of_file(fixture_path("tables") / name); };
  const std::string card = R"(---
configs:
- {config_name: a, default: true, data_files: [{split: train, path: ["a/**/*", "[ab]?"]}]}
- {config_name: b, data_dir: b, data_files: "*.csv"}
---)";
  return {rows_target("csv", scratch / "rows.csv",
                      {"id,text\r\n1,\"a \"\"b\"\"\nc\"\r\n,\n2,é\n", "sep=;\n\"text\";n\n\"\";1",
                       "text\tn\n\"a\" b\t1\n"}),
          rows_target("json-rows", scratch / "rows.json",
                      {R"({"text": "a\"", "n": NaN})"
                       "\n"
                       R"({"text": ["b", "é"]})",
                       R"([{"text": "}", "m": {}}, {"text": null}])"}),
          rows_target("table", scratch / "rows.arrow",
                      {table("rows.parquet"), table("file.arrow"), table("stream.arrow")}),
          {"dataset-card", {card}, [](std::string_view input) {
             if (splits_of_card(input, "README.md", {"a/x/1.csv", "b/2.csv"}).empty())
               fail("no split");
           }}};
}

}  // namespace bevatron::test
