#include "data/corpus/preprocess.h"

#include <gtest/gtest.h>

#include "data/datasets.h"
#include "support/files.h"
#include "support/messages.h"
#include "support/process.h"

namespace bevatron::test {
namespace {

using namespace std::string_view_literals;
using Texts = std::vector<std::string>;

class Preprocess : public ::testing::Test {
 protected:
  std::vector<PreprocessedDataset> convert(const Path& input) {
    config.inputs = {input};
    return preprocess(config, *tokenizer, recorded.log());
  }
  Texts texts(const Path& prefix) const {
    Texts found;
    for (const Ids& ids : read_dataset(prefix)) found.push_back(tokenizer->decode(ids));
    return found;
  }
  Texts documents(std::string_view contents) {
    return texts(convert(folder.write("corpus", contents))[0].prefix);
  }
  std::string fault(std::string_view contents, const char* name = "corpus") {
    std::string message = error_of([&] { convert(folder.write(name, contents)); });
    EXPECT_TRUE(std::filesystem::is_empty(folder / "out")) << message;
    return message;
  }
  std::string filtered(std::string_view contents, const std::string& command) const {
    folder.write("plain", contents);
    EXPECT_EQ(run(command + " <plain >filtered", folder.path()).status, 0);
    return contents_of(folder / "filtered");
  }

  const TempFolder folder;
  const std::unique_ptr<Tokenizer> tokenizer = make_tokenizer({});
  PreprocessConfig config{{.workers = 2}, folder / "out/set", /*overwrite=*/true};
  RecordedLog recorded;
};

TEST_F(Preprocess, EveryFormOfACorpusGivesTheSameDocuments) {
  const Texts expected{"one\n é 😀", R"({two} "\)"};
  for (const std::string_view form :
       {"one\n é 😀\n\n{two} \"\\"sv, "\n\none\n é 😀\n \t\n\n{two} \"\\\n\n"sv,
        R"({"text": "one\n é 😀"}

{"id": [1, {"text": 2}], "text": "{two} \"\\"})"sv,
        R"({"text": 0, "text": "one\n \u00e9 \ud83d\ude00", "score": NaN}
{"hash": 340282366920938463463374607431768211455, "text": "{two} \"\\", "low": -Infinity}
)"sv,
        R"([{"text": "one\n é 😀", "meta": {}},
 {"text": "{two} \"\\"}])"sv,
        R"({
  "text": "one\n é 😀"
}
{
  "text": "{two} \"\\"
})"sv}) {
    EXPECT_EQ(documents(form), expected) << form;
    EXPECT_EQ(documents("\xEF\xBB\xBF" + std::string(form)), expected) << form;
    for (const char* filter :
         {"gzip", "zstd", "xz", "bzip2", "iconv -f UTF-8 -t UTF-32", "sed 's/$/\\r/;$a\\\\'",
          "iconv -f UTF-8 -t UTF-16", "(iconv -f UTF-8 -t UTF-16 | xz)"}) {
      EXPECT_EQ(documents(filtered(form, filter)), expected) << filter << form;
    }
  }
}

TEST_F(Preprocess, ProseThatBeginsWithABracketIsPlainText) {
  EXPECT_EQ(documents("[Enter Ghost]\n\n{aside}"), (Texts{"[Enter Ghost]", "{aside}"}));
  EXPECT_EQ(documents("{aside} Who?"), Texts{"{aside} Who?"});
}

TEST_F(Preprocess, EachRowOfCsvIsADocument) {
  EXPECT_EQ(documents("Text,url\n\"one, two\",a\n,b\nthree,c\n"), (Texts{"one, two", "three"}));
}

TEST_F(Preprocess, RecordsSurviveChunkingWithAnyNumberOfWorkers) {
  Texts expected;
  for (int k = 0; k < 70000; ++k) expected.push_back("document " + std::to_string(k));
  expected[30000] = std::string(700000, 'x');
  std::string paragraphs;
  std::string lines;
  std::string array = "[";
  for (const std::string& text : expected) {
    paragraphs += text + "\r\n\r\n";
    lines += R"({"text":")" + text + "\"}\n";
    array += R"({"text":")" + text + "\"},";
  }
  array.back() = ']';
  std::string first_index;
  config.workers = 1;
  for (const std::string& form : {paragraphs, lines, array}) {
    EXPECT_TRUE(documents(form) == expected);
    const std::string index = contents_of(folder / "out/set_text_document.idx");
    if (first_index.empty()) first_index = index;
    EXPECT_TRUE(index == first_index);
    config.workers += 3;
  }
  EXPECT_EQ(verify_dataset(folder / "out/set_text_document").documents, 70000);
  EXPECT_TRUE(mentions(error_of([&] { documents(lines + "{oops\n" + lines); }), {"line 70001:"}));
  EXPECT_TRUE(texts(folder / "out/set_text_document") == expected);
}

TEST_F(Preprocess, EachKeyGetsItsOwnSetAndEmptyDocumentsAreCounted) {
  config.json_keys = {"q", "a"};
  config.append_eod = true;
  const Path input = folder.write("pairs", R"({"q": "", "a": "A"}
{"q": "B", "a": ["C", "", "D"]}
{"q": null, "a": "E"})");
  config.inputs = {input, folder.write("more", R"({"q": "F", "a": []})")};
  const auto results = preprocess(config, *tokenizer, recorded.log());
  EXPECT_EQ(read_dataset(folder / "out/set_q_document"),
            (std::vector<Ids>{{'B', 256}, {'F', 256}}));
  EXPECT_EQ(read_dataset(folder / "out/set_a_document"),
            (std::vector<Ids>{{'A', 256}, {'C'}, {'D', 256}, {'E', 256}}));
  EXPECT_EQ(verify_dataset(results[1].prefix).documents, 3);
  EXPECT_EQ(results[0].skipped_empty, 2);
  EXPECT_TRUE(mentions(recorded.info, {"2 documents, 4 tokens, 2 empty", "7 tokens, 1 empty"}));
  EXPECT_TRUE(mentions(error_of([&] { documents("prose"); }), {"plain text", "--json-keys"}));
}

TEST_F(Preprocess, ABadRecordIsLocatedAndLeavesNothingBehind) {
  const std::string good = "{\"text\": \"a\"}\n\n";
  const std::vector<std::pair<std::string, std::string>> faults{
      {R"({"text": "b)", "not closed"},
      {R"({"text": "b"} {"text": "c"})", "not valid JSON"},
      {R"({"text": "\ud800"})", "surrogate"},
      {R"({"body": "b"})", "'body'); name the key of the text with --json-keys"},
      {R"({"text": 5})", "neither a string"},
      {R"("b")", "not a record"},
      {"{\"text\": \"caf\xE9\"}", "not UTF-8"},
      {"{\"text\":" + std::string(5000, '[') + std::string(5000, ']') + "}", "nests"}};
  for (const auto& [line, cause] : faults) {
    EXPECT_TRUE(mentions(fault(fmt::format("{0}{1}\n{0}", good, line)), {"corpus, line 3", cause}));
  }
  EXPECT_TRUE(mentions(fault("oops\n" + good, "a.jsonl"), {"a.jsonl, line 1:", "not valid JSON"}));
  EXPECT_TRUE(mentions(fault("a\n\nb\ncaf\xE9\n"), {"line 4:", "iconv"}));
  EXPECT_TRUE(mentions(fault("[" + good + ",7]"), {"line 3:", "'7]'"}));
  EXPECT_TRUE(mentions(fault("[" + good), {"array is never closed"}));
  EXPECT_TRUE(mentions(fault("[" + good + ",{\n"), {"line 3:", "record is never closed"}));
}

TEST_F(Preprocess, AFileThatIsNoCorpusIsNamed) {
  EXPECT_TRUE(mentions(fault(""), {"corpus has no text"}));
  EXPECT_TRUE(mentions(fault(R"({"text": ""})"), {"no text", "1 empty"}));
  EXPECT_TRUE(mentions(fault("PK\x03\x04"), {"corpus", "zip archive"}));
  EXPECT_TRUE(mentions(fault(filtered("text", "iconv -t UTF-16BE")), {"corpus", "mark"}));
  EXPECT_TRUE(mentions(fault("MMIDIDX\0\0\1"sv), {"corpus", "binary"}));
  std::string zipped = filtered("some text that is worth compressing", "gzip");
  EXPECT_TRUE(mentions(fault(zipped.substr(0, zipped.size() - 5)), {"corpus", "cut short"}));
  zipped[zipped.size() - 6] ^= 1;
  EXPECT_TRUE(mentions(fault(zipped), {"corpus", "damaged"}));
  EXPECT_TRUE(mentions(error_of([&] { convert(folder / "absent"); }), {"absent", "No such file"}));
  EXPECT_TRUE(mentions(error_of([&] { convert(folder.path()); }), {"directory"}));
}

TEST_F(Preprocess, CompressedStreamsReadWholeOrNotAtAll) {
  std::string text;
  for (int64_t k = 0; k < 90000; ++k) text += fmt::format("{} ", k * k % 99991);
  for (const char* program : {"gzip -1", "zstd", "xz -0", "bzip2 -1"}) {
    SCOPED_TRACE(program);
    const std::string whole = filtered(text, program);
    EXPECT_TRUE(documents(whole + whole) == Texts{text + text});
    for (const size_t size : {size_t{20}, whole.size() / 2, whole.size() - 1, whole.size() + 3}) {
      EXPECT_TRUE(mentions(error_of([&] { documents((whole + whole).substr(0, size)); }),
                           {"corpus", "cut short", "copy it again"}))
          << size;
    }
    for (const size_t at : {whole.size() / 2, whole.size() - 3}) {
      std::string damaged = whole;
      damaged[at] ^= 1;
      EXPECT_TRUE(mentions(error_of([&] { documents(damaged); }), {"corpus"})) << at;
    }
    EXPECT_TRUE(mentions(error_of([&] { documents(filtered("", program)); }), {"has no text"}));
  }
}

TEST_F(Preprocess, AnEscapedQuoteMayLieAcrossTwoBlocks) {
  for (const char* padding : {"", " ", "  ", "   ", "    "}) {
    std::string escaped;
    std::string expected;
    for (int k = 0; k < 60000; ++k) {
      escaped += R"(\\\"})";
      expected += R"(\"})";
    }
    EXPECT_TRUE(documents(fmt::format(R"([{}{{"text": "{}"}}])", padding, escaped)) ==
                Texts{expected});
  }
}

TEST_F(Preprocess, RemovesWhatAKilledRunLeftOfItsOwnOutput) {
  const Path input = folder.write("corpus.txt", "text");
  config.inputs = {input};
  config.output_prefix = folder / "a";
  const Path own = folder.write("a_text_document.bin.0123abcd.partial", "");
  const Path other = folder.write("b_text_document.bin.0123abcd.partial", "");
  preprocess(config, *make_tokenizer({}), {});
  EXPECT_FALSE(exists(own));
  EXPECT_TRUE(exists(other));
}

TEST_F(Preprocess, ShakespeareGivesMegatronsDocuments) {
  SKIP_WITHOUT_SHARED();
  const auto gpt2 = make_tokenizer({.kind = TokenizerKind::gpt2_bpe,
                                    .vocab_file = shared_path("reference/core/byte-vocab.json"),
                                    .merge_file = shared_path("reference/core/byte-merges.txt")});
  config.inputs = {shared_path("data/tinyshakespeare.txt")};
  config.append_eod = true;
  std::vector<Ids> ours = read_dataset(preprocess(config, *gpt2, {})[0].prefix);
  ours.resize(600);
  EXPECT_TRUE(ours == read_dataset(shared_path("reference/core/a_u16")));
}

}  // namespace
}  // namespace bevatron::test
