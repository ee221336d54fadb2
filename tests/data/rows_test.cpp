#include <gtest/gtest.h>

#include <atomic>

#include "base/error.h"
#include "data/rows/inputs.h"
#include "data/rows/reader.h"
#include "support/files.h"
#include "support/messages.h"
#include "support/process.h"

namespace bevatron::test {
namespace {

class RowReader : public ::testing::Test {
 protected:
  /// A line for each row.
  std::string read(const Path& file) {
    std::string all;
    places.clear();
    read_rows({file}, options, recorded.log(), [&](RowChunk& chunk) -> InOrder {
      std::string rows;
      chunk.for_each([&](int64_t row) { rows.append(chunk.json(row)) += '\n'; });
      return [&, rows, last = chunk.place(chunk.size() - 1)] {
        all += rows;
        places.push_back(last);
      };
    });
    return all;
  }
  std::string rows_of(const char* name, std::string_view contents) {
    return read(folder.write(name, contents));
  }
  std::string fault(const char* name, std::string_view contents) {
    return error_of([&] { rows_of(name, contents); });
  }
  static std::string table(const char* name) {
    return contents_of(source_path("tests/fixtures/tables") / name);
  }

  const TempFolder folder;
  RowOptions options{.threads = 2};
  RecordedLog recorded;
  std::vector<RowPlace> places;  ///< Of each chunk's last row.
};

TEST_F(RowReader, TablesGiveTheRowsOfTheirJson) {
  for (const char* name : {"rows.parquet", "file.arrow", "stream.arrow"}) {
    SCOPED_TRACE(name);
    options.columns = {};
    EXPECT_EQ(rows_of("plain", table(name)), table("rows.jsonl"));
    EXPECT_EQ(places.back().text(), (folder / "plain").string() + ", row 3");
    ASSERT_EQ(run("gzip -f plain", folder.path()).status, 0);
    EXPECT_EQ(read(folder / "plain.gz"), table("rows.jsonl"));
    options.columns = {"score", "missing"};
    EXPECT_EQ(read(folder / "plain.gz"), table("rows.jsonl"));
    options.columns = {"score"};
    EXPECT_EQ(read(folder / "plain.gz"), "{}\n{\"score\":0.1}\n{\"score\":2.0}\n");
  }
}

TEST_F(RowReader, ATableThatIsCutShortOrDamagedIsRefused) {
  for (const char* name : {"rows.parquet", "file.arrow", "stream.arrow"}) {
    const std::string whole = table(name);
    for (const size_t size : {size_t{20}, whole.size() / 2, whole.size() - 8, whole.size() - 1}) {
      EXPECT_TRUE(mentions(fault(name, whole.substr(0, size)), {name, "cut short"})) << size;
    }
    std::string damaged = whole;
    for (size_t at = 0; (at = damaged.find("three", at)) != damaged.npos;) damaged[at] = '\xFF';
    EXPECT_TRUE(mentions(fault(name, damaged), {name, "from row", "damaged"}));
  }
  EXPECT_TRUE(mentions(fault("two", table("stream.arrow") + table("stream.arrow")), {"follow"}));
  EXPECT_TRUE(mentions(fault("a.parquet", "<html>"), {"a.parquet", "begins with '<html>'"}));
  EXPECT_TRUE(mentions(fault("a.parquet", "version https://git-lfs.github.com/spec/v1\n"),
                       {"git lfs pull"}));
}

TEST_F(RowReader, TablesThatWereJoinedInAStreamAreRefused) {
  for (const char* name : {"rows.parquet", "file.arrow"}) {
    folder.write("two", table(name) + table(name));
    ASSERT_EQ(run("gzip -f two", folder.path()).status, 0);
    EXPECT_TRUE(mentions(error_of([&] { read(folder / "two.gz"); }), {"cannot be joined"})) << name;
  }
}

TEST_F(RowReader, NoMemberOfAGzipFileIsLost) {
  const std::string row = R"({"text":")" + std::string(600000, 'x') + "\"}\n";
  folder.write("one", row);
  ASSERT_EQ(run("gzip one", folder.path()).status, 0);
  const std::string member = contents_of(folder / "one.gz");
  const std::string zeros(300000, '\0');
  EXPECT_TRUE(rows_of("a.gz", member + zeros + member + zeros) == row + row);
  EXPECT_TRUE(mentions(fault("a.gz", member + "X" + member.substr(1)), {"a.gz", "damaged"}));
  EXPECT_TRUE(mentions(fault("a.gz", member + member[0]), {"a.gz", "cut short"}));
  EXPECT_TRUE(mentions(fault("a.jsonl.zst", ""), {"a.jsonl.zst", "no bytes"}));
}

TEST_F(RowReader, CsvIsReadAsSpreadsheetsWriteIt) {
  const std::string expected = R"({"id":"1","text":"a, \"b\";\nc"}
{"id":"02","text":""}
)";
  for (const std::string_view contents : {
           "id,text\n1,\"a, \"\"b\"\";\nc\"\n02,\n",
           "\xEF\xBB\xBF\"id\",\"text\"\r\n1,\"a, \"\"b\"\";\r\nc\"\r\n02,\"\"",
           "id,text\r1,\"a, \"\"b\"\";\rc\"\r02,\r",
           "id;text\n1;\"a, \"\"b\"\";\nc\"\n02;\n",
           "id\ttext\n1\t\"a, \"\"b\"\";\nc\"\n02\t\n",
           "sep=:\nid:text\n1:\"a, \"\"b\"\";\nc\"\n02:\n",
           "\n,,\nid, text ,\n1,\"a, \"\"b\"\";\nc\",\n\n,,\nid, text ,\n02,,,\n",
       }) {
    EXPECT_EQ(rows_of("a.csv", contents), expected) << contents;
  }
  EXPECT_EQ(rows_of("a.csv", "text\n\"a\r\nb\"\r\n"), "{\"text\":\"a\\u000d\\nb\"}\n");
  EXPECT_EQ(rows_of("a.csv", ",text\n0,a\n"), "{\"Unnamed: 0\":\"0\",\"text\":\"a\"}\n");
  EXPECT_EQ(rows_of("a.tsv", "a\tb\n\"x\" y\t1\n\"open\t2\n"),
            R"({"a":"\"x\" y","b":"1"}
{"a":"\"open","b":"2"}
)");
  EXPECT_EQ(rows_of("a.csv", "a, b\n1, 2\n"), "{\"a\":\"1\",\"b\":\"2\"}\n");
  EXPECT_EQ(rows_of("a.csv", ""), "");
}

TEST_F(RowReader, CsvWithoutItsNameIsKnownByItsHeader) {
  EXPECT_EQ(rows_of("piped", "prompt,answer\na,b\n"), "{\"prompt\":\"a\",\"answer\":\"b\"}\n");
  EXPECT_EQ(rows_of("a.txt", "text\tmy id\na\tb\n"), "{\"text\":\"a\",\"my id\":\"b\"}\n");
  EXPECT_EQ(rows_of("a.txt", "Hello,world\n"), "{\"text\":\"Hello,world\"}\n");
  EXPECT_EQ(rows_of("piped", "text, and more\n"), "{\"text\":\"text, and more\"}\n");
}

TEST_F(RowReader, CsvThatCouldBeMisreadIsRefused) {
  EXPECT_TRUE(mentions(fault("a.csv", "a,b\n\"1\n\",2\n3\n"), {"a.csv, line 4:", "has 1 cell"}));
  EXPECT_TRUE(mentions(fault("a.csv", "a,b\n1,2,3\n"), {"line 2:", "3 cells", "quotes"}));
  EXPECT_TRUE(mentions(fault("a.csv", "a,b\n1,\"2\n3,4\n"), {"line 2:", "never closed"}));
  EXPECT_TRUE(
      mentions(fault("a.csv", "a,b\n1,\"Hi\" he said\n"), {"line 2:", "follows the quote"}));
  EXPECT_TRUE(mentions(fault("a.csv", "a,b,a\n1,2,3\n"), {"line 1:", "two columns 'a'"}));
  EXPECT_TRUE(mentions(fault("a.csv", "a, b\n1, \"2\"\n"), {"line 2:", "a space stands"}));
  for (const std::string title : {"Report\n\n", "Report,\n"}) {
    EXPECT_TRUE(mentions(fault("a.csv", title + "a,b\n1,2\n"), {"'Report'", "title"}));
  }
}

TEST_F(RowReader, CsvRowsKeepTheirPlacesAcrossBlocks) {
  std::string contents = "n,text\n";
  std::string expected;
  for (int k = 0; k < 3000; ++k) {
    const std::string filler(k == 1000 ? 700000 : k % 400, 'x');
    contents += fmt::format("{},\"{}\n\"\"\"\n", k, filler);
    expected += fmt::format(R"({{"n":"{}","text":"{}\n\""}})", k, filler) + '\n';
  }
  EXPECT_TRUE(rows_of("a.csv", contents) == expected);
  EXPECT_GT(places.size(), 2);
  EXPECT_TRUE(places.back().text().ends_with("a.csv, line 6000 (row 3000)"));
}

TEST_F(RowReader, PlainTextIsCutIntoTheUnitThatIsAskedFor) {
  const std::string text = "a\nb\n\nc\n";
  EXPECT_EQ(rows_of("a.txt", text), "{\"text\":\"a\\nb\"}\n{\"text\":\"c\"}\n");
  options.text_unit = TextUnit::line;
  EXPECT_EQ(rows_of("a.txt", text), "{\"text\":\"a\"}\n{\"text\":\"b\"}\n{\"text\":\"c\"}\n");
  options.text_unit = TextUnit::file;
  EXPECT_EQ(rows_of("a.txt", text), "{\"text\":\"a\\nb\\n\\nc\"}\n");
}

TEST_F(RowReader, FewChunksExistAtOnceAndTheFirstErrorWins) {
  std::string lines;
  for (int k = 0; k < 4000; ++k) lines += R"({"text": ")" + std::string(1000, 'x') + "\"}\n";
  const Path file = folder.write("a.jsonl", lines + "\xFF\n");
  std::atomic<int> begun = 0;
  int finished = 0;
  const auto failing_from = [&](int64_t bad_row) {
    begun = finished = 0;
    return error_of([&] {
      read_rows({file}, options, {}, [&](RowChunk& chunk) -> InOrder {
        ++begun;
        chunk.for_each([&](int64_t row) {
          if (chunk.place(row).row >= bad_row) fail("it is bad");
        });
        return [&] { EXPECT_LE(begun - finished++, 5); };
      });
    });
  };
  EXPECT_TRUE(mentions(failing_from(5000), {"line 4001", "not UTF-8"}));
  EXPECT_GT(finished, 10);
  EXPECT_TRUE(mentions(failing_from(3500), {"a.jsonl, line 3500: it is bad"}));
}

class Inputs : public ::testing::Test {
 protected:
  void add(std::initializer_list<const char*> names, std::string_view contents = "") const {
    for (const Path name : names) {
      create_folder((folder / name).parent_path());
      folder.write(name, contents);
    }
  }
  /// The names below the folder, joined by spaces.
  std::string expand(const char* word, Part part = Part::train) {
    std::string names;
    for (const Path& file : expand_inputs({folder / word}, part, recorded.log())) {
      names += (names.empty() ? "" : " ") + file.lexically_relative(folder.path()).string();
    }
    return names;
  }
  std::string refusal(const char* word, Part part = Part::train) {
    return error_of([&] { expand(word, part); });
  }

  const TempFolder folder;
  RecordedLog recorded;
};

TEST_F(Inputs, AFolderGivesOneSplitAndSaysSo) {
  add({"d/README.md", "d/LICENSE.txt", "d/.gitattributes", "d/.cache/train.json", "d/load.py",
       "d/dataset_infos.json", "d/data/train-00001-of-00003.parquet",
       "d/data/train-00000-of-00003.parquet", "d/data/validation-00000-of-00001.parquet",
       "d/data/test-00000-of-00001.parquet"});
  std::filesystem::create_directory_symlink("..", folder / "d/data/loop");
  EXPECT_EQ(expand("d"), "d/data/train-00000-of-00003.parquet d/data/train-00001-of-00003.parquet");
  EXPECT_TRUE(
      mentions(recorded.info, {"split 'train'", "2 files", "leaving out 'test'", "load.py"}));
  EXPECT_TRUE(mentions(recorded.warnings, {"only 2 of the 3 shards"}));
  EXPECT_EQ(expand("d", Part::valid), "d/data/validation-00000-of-00001.parquet");
  EXPECT_TRUE(folder_has_split(folder / "d", Part::valid));

  add({"plain/b/2.jsonl.zst", "plain/a/contest.jsonl", "plain/readme.txt"});
  EXPECT_EQ(expand("plain", Part::valid), "plain/a/contest.jsonl plain/b/2.jsonl.zst");
  EXPECT_FALSE(folder_has_split(folder / "plain", Part::valid));

  add({"hub/blobs/1", "hub/snapshots/old/train.csv", "hub/snapshots/new/dev.csv"});
  add({"hub/refs/main"}, "new");
  std::filesystem::create_symlink("../../blobs/1", folder / "hub/snapshots/new/train.csv");
  EXPECT_EQ(expand("hub"), "hub/snapshots/new/train.csv");
}

TEST_F(Inputs, AFolderThatLeavesADoubtIsRefused) {
  add({"a/data.jsonl", "a/test.jsonl"});
  EXPECT_TRUE(mentions(refusal("a"), {"no train split", "'data.jsonl'", "'test'"}));
  add({"b/en/train.csv", "b/de/train.csv"});
  EXPECT_TRUE(mentions(refusal("b"), {"several train splits", "'de'", "'en'"}));
  EXPECT_TRUE(mentions(refusal("b/en", Part::valid), {"no validation split"}));
  add({"c/train_sft-00000-of-00001.parquet", "c/train_gen-00000-of-00001.parquet"});
  EXPECT_TRUE(mentions(refusal("c"), {"'train_gen' and 'train_sft'"}));
  add({"d/train.csv", "d/train.parquet", "e/x.jsonl", "e/x.jsonl.gz"});
  for (const char* name : {"d", "e"}) EXPECT_TRUE(mentions(refusal(name), {"two forms"}));
  add({"f/train/test.json"});
  EXPECT_TRUE(mentions(refusal("f"), {"train/test.json", "two splits"}));
  add({"g/Emma.txt", "g/Kim.txt", "g/Night train.txt"});
  EXPECT_TRUE(mentions(refusal("g"), {"2 files of no split"}));
  add({"h/README.md"});
  EXPECT_TRUE(mentions(refusal("h"), {"has no file named as"}));
}

TEST_F(Inputs, TheCardOfADataSetDividesIt) {
  const std::string card = R"(---
configs:
- config_name: main
  data_files:
  - {split: train, path: [main/b*, "more/**/*.json"]}
  - {split: test, path: main/a*}
- config_name: absent
  data_files: absent/*
- config_name: other
  data_dir: other
  data_files: "*.json"
)";
  add({"d/main/a.json", "d/main/b.json", "d/more/c.json", "d/more/x/y/d.json"});
  add({"d/README.md"}, card + "---\ntext: [");
  EXPECT_EQ(expand("d"), "d/main/b.json d/more/c.json d/more/x/y/d.json");
  EXPECT_EQ(expand("d", Part::test), "d/main/a.json");
  add({"d/other/e.json"});
  EXPECT_TRUE(mentions(refusal("d"), {"README.md", "main", "other", "no default"}));
  add({"d/README.md"}, card + "  default: true\n---\n");
  EXPECT_EQ(expand("d"), "d/other/e.json");
  add({"d/README.md"}, "---\nconfigs:\n- {config_name: m, data_dir: more/x}\n---\n");
  EXPECT_EQ(expand("d"), "d/more/x/y/d.json");
}

TEST_F(Inputs, ACardMayFollowBlankLinesAndWhatItLeavesOutIsNamed) {
  add({"d/data/0.parquet", "d/sample/0.parquet", "d/load.py"});
  add({"d/README.md"}, "\n---\nconfigs:\n- {config_name: default, data_files: data/*}\n---\n");
  EXPECT_EQ(expand("d"), "d/data/0.parquet");
  EXPECT_TRUE(mentions(recorded.info, {"leaving out", "sample/0.parquet"}));
}

TEST_F(Inputs, HeldOutDataIsKnownByItsOtherNames) {
  add({"a/trainset.json", "a/devSet.json", "a/testData.json"});
  EXPECT_EQ(expand("a"), "a/trainset.json");
  EXPECT_EQ(expand("a", Part::valid), "a/devSet.json");
  add({"b/part-0.json", "b/holdout-0.json"});
  EXPECT_TRUE(mentions(refusal("b"), {"no train split"}));
}

TEST_F(Inputs, TheFolderOfASplitIsReadWhole) {
  add({"d/train/1/train_0.json", "d/train/2/train_0.json", "d/validation/1/holdout_0.json",
       "d/validation/2/holdout_0.json", "test/train.json", "test/test.json"});
  for (const char* word : {"d", "d/train", "d/train/"}) {
    EXPECT_EQ(expand(word), "d/train/1/train_0.json d/train/2/train_0.json");
  }
  EXPECT_EQ(expand("d/validation", Part::valid), expand("d", Part::valid));
  EXPECT_EQ(expand("test"), "test/train.json");
}

TEST_F(Inputs, ADocumentIsNotTakenForANoteByItsFirstWord) {
  add({"d/license-plates.txt", "d/notice_12.txt", "d/NOTICE.txt", "d/LICENSE-MIT.txt",
       "d/README_zh.txt"});
  for (const char* word : {"d", "d/*.txt"}) {
    EXPECT_EQ(expand(word), "d/license-plates.txt d/notice_12.txt");
  }
}

TEST_F(Inputs, BracesLoseNoFileAndRepeatNone) {
  add({"d/a.json", "d/x/b.json", "d/x/c.json"});
  EXPECT_EQ(expand("d/**/{b,a}.json"), "d/a.json d/x/b.json");
  EXPECT_EQ(expand("d/x/{c*,*}.{json,csv}"), "d/x/b.json d/x/c.json");
  EXPECT_TRUE(mentions(refusal("d/{a,z}.json"), {"d/z.json does not exist"}));
}

TEST_F(Inputs, PatternsMatchInAStableOrder) {
  add({"d/README.md", "d/train.json", "d/test.json", "d/x/y/a.json", "d/[1].txt"});
  EXPECT_EQ(expand("d/**/a*"), "d/x/y/a.json");
  EXPECT_EQ(expand("d/[1].txt"), "d/[1].txt");
  EXPECT_EQ(recorded.warnings, "");
  EXPECT_EQ(expand("d/*.*"), "d/[1].txt d/test.json d/train.json");
  EXPECT_TRUE(mentions(recorded.warnings, {"test.json is read together with", "train.json"}));
  EXPECT_TRUE(mentions(refusal("d/*.csv"), {"no data file matches", "*.csv"}));
  EXPECT_TRUE(mentions(error_of([] { expand_inputs({"-", "-"}, Part::train, {}); }), {"twice"}));
}

}  // namespace
}  // namespace bevatron::test
