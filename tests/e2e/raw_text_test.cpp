// Text that has not been preprocessed, through the executable.

#include <fmt/core.h>

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

TEST(RawText, EvalMeasuresWhatPreprocessWouldMake) {
  const Workspace work;
  work.train("run", "--save saved --save-interval 8");
  std::string paragraphs;
  std::string table = "id,body\n";
  for (int k = 0; k < 20; ++k) {
    paragraphs += fmt::format("the fox, number {}\n\n", k * k);
    table += fmt::format("{},\"the fox, number {}\"\n", k, k * k);
  }
  work.write("a.txt", paragraphs);
  work.write("a.csv", table);
  work.succeed(
      "mkdir set && echo other > set/train.txt && gzip < a.txt > set/test.txt.gz && "
      "bevatron preprocess --load saved --input - --output-prefix a --append-eod < a.txt");
  const auto eval = [&](const std::string& words) {
    return work.succeed("bevatron eval --load saved --json " + words).out;
  };
  const std::string expected = eval("--data-path a_text_document");
  for (const char* words : {"--data-path a.txt", "--data-path a.csv --json-keys body",
                            "--data-path set", "--data-path - < a.txt"}) {
    EXPECT_EQ(eval(words), expected) << words;
  }
  EXPECT_NE(eval("--data-path set --part train"), expected);
  for (const std::string flags : {" --split 70,30,0", " --nproc 2"}) {
    EXPECT_EQ(eval("--data-path a.txt" + flags), eval("--data-path a_text_document" + flags));
  }
  const auto refusal = [&](const std::string& words) {
    return work.run("bevatron eval --load saved --data-path " + words).err;
  };
  EXPECT_TRUE(mentions(refusal("- --nproc 2 < a.txt"), {"2 ranks", "pipe"}));
  EXPECT_TRUE(mentions(refusal("a.txt a_text_document"), {"measure each by itself"}));
  EXPECT_TRUE(mentions(refusal("a.csv"), {"a.csv, line 2", "'body'", "--json-keys"}));
  EXPECT_TRUE(mentions(refusal("- < /dev/null"), {"standard input", "nothing to predict"}));
}

TEST(RawText, AFileWithAnArticleOnEachLineIsNoticed) {
  const TempFolder folder;
  const std::string command =
      "seq 300 | bevatron preprocess --input - --output-prefix a --tokenizer-type ByteTokenizer "
      "--overwrite";
  EXPECT_TRUE(mentions(run(command, folder.path()).err,
                       {"standard input, line 1", "300 lines", "--document-per line"}));
  const Outcome by_line = run(command + " --document-per line", folder.path());
  EXPECT_EQ(by_line.err, "");
  EXPECT_TRUE(mentions(by_line.out, {"300 documents"}));
}

TEST(RawText, OnlyTablesNeedThePlugIn) {
  const TempFolder folder;
  std::filesystem::copy_file(executable_path(), folder / "alone");
  const auto preprocess = [&](const char* name) {
    return run(fmt::format("./alone preprocess --input '{}' --output-prefix a --tokenizer-type "
                           "ByteTokenizer",
                           (source_path("tests/fixtures/tables") / name).string()),
               folder.path());
  };
  EXPECT_TRUE(mentions(preprocess("rows.jsonl").err, {"line 2", "no key 'text'"}));
  EXPECT_TRUE(mentions(preprocess("rows.parquet").err,
                       {"rows.parquet is Parquet", "libbevatron_arrow.so", "scripts/build"}));
}

}  // namespace
}  // namespace bevatron::test
