#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include <array>
#include <set>

#include "base/files.h"
#include "base/json.h"
#include "base/numbers.h"
#include "base/random.h"
#include "base/text.h"
#include "support/files.h"
#include "support/messages.h"

namespace bevatron::test {
namespace {

using namespace std::string_view_literals;

TEST(Files, AnAtomicFileReplacesTheOldOneOnlyWhenCommitted) {
  const TempFolder folder;
  const Path path = folder.write("state", "old");
  {
    AtomicFile abandoned(path);
    abandoned.file().write("new");
  }
  EXPECT_EQ(contents_of(path), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
  write_file_atomically(path, "new");
  EXPECT_EQ(contents_of(path), "new");
}

TEST(Files, ErrorsNameThePath) {
  const TempFolder folder;
  const Path path = folder.write("ten", "0123456789");
  EXPECT_TRUE(mentions(error_of([&] { read_file(folder / "absent", 9); }), {"absent", "No such"}));
  EXPECT_TRUE(mentions(error_of([&] { read_file(folder.path(), 9); }), {"Is a directory"}));
  EXPECT_TRUE(mentions(error_of([&] { read_file(path, 9); }), {"ten", "larger"}));
  EXPECT_TRUE(mentions(error_of([&] { create_folder(path / "inside"); }), {"ten/inside"}));
  std::array<std::byte, 4> bytes{};
  EXPECT_TRUE(mentions(error_of([&] { File::open_for_reading(path).read_at(8, bytes); }),
                       {"ten", "cut short", "12"}));
}

TEST(Files, AppendsAndMaps) {
  const TempFolder folder;
  const Path path = folder.write("log", "");
  EXPECT_TRUE(MappedFile(path).bytes().empty());
  File::open_for_appending(path).write("a");
  File::open_for_appending(path).write("b");
  const MappedFile mapped(path);
  ASSERT_EQ(mapped.bytes().size(), 2);
  EXPECT_EQ(mapped.bytes()[1], std::byte{'b'});
}

TEST(Json, ErrorsNameTheOriginAndTheLine) {
  EXPECT_TRUE(
      mentions(error_of([] { parse_json("{\n\"a\": ,}", "ds.json"); }), {"ds.json", "line 2"}));
}

TEST(Json, DepthIsBoundedButBracketsInStringsDoNotCount) {
  const std::string brackets(kMaxJsonDepth + 1, '[');
  EXPECT_TRUE(mentions(error_of([&] { parse_json(brackets, "deep"); }), {"deep", "nests"}));
  EXPECT_EQ(parse_json("\"\\\"" + brackets + "\"", "flat"), "\"" + brackets);
}

TEST(Json, ReadsAFileWithAByteOrderMark) {
  const TempFolder folder;
  EXPECT_EQ(read_json_file(folder.write("a.json", "\xFF\xFE[\0\x37\0]\0"sv)).at(0), 7);
}

TEST(Numbers, RoundsAndFormats) {
  EXPECT_EQ(ceil_div(7, 7), 1);
  EXPECT_EQ(round_up(8, 7), 14);
  EXPECT_EQ(format_count(999), "999");
  EXPECT_EQ(format_count(-123456), "-123,456");
  EXPECT_EQ(format_count(1234567), "1,234,567");
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(1.5 * (1 << 30)), "1.5 GiB");
  EXPECT_EQ(format_duration(59.6), "1m00s");
  EXPECT_EQ(format_duration(3 * 3600 + 7 * 60), "3h07m");
  EXPECT_EQ(format_duration(52 * 3600), "2d04h");
}

TEST(Random, KeysDependOnEveryPartAndOnTheirOrder) {
  std::set<uint64_t> values;
  for (uint64_t a = 0; a < 50; ++a) {
    for (uint64_t b = 0; b < 50; ++b) values.insert(RandomKey{}.with(a).with(b).value);
  }
  EXPECT_EQ(values.size(), 2500);
  EXPECT_NE(RandomKey{}.with("ab").with("c").value, RandomKey{}.with("a").with("bc").value);
}

TEST(Random, NeighbouringElementsAndStreamsAreUniformAndIndependent) {
  const RandomKey key = RandomKey{1234}.with(0);
  const RandomKey other = RandomKey{1234}.with(1);
  constexpr int kPerCell = 200;
  std::array<int, 512> cells{};
  const auto eighth = [](RandomKey k, uint32_t at) {
    return static_cast<int>(random_unit(k, at) * 8);
  };
  for (uint32_t at = 0; at < 2 * kPerCell * cells.size(); at += 2) {
    ++cells[eighth(key, at) * 64 + eighth(key, at + 1) * 8 + eighth(other, at)];
  }
  double chi_square = 0;
  for (const int count : cells)
    chi_square += (count - kPerCell) * (count - kPerCell) * 1.0 / kPerCell;
  EXPECT_NEAR(chi_square, 511, 4 * 32);  // Its mean, and four standard deviations.
}

std::string decoded(std::string_view bytes, size_t first_block) {
  TextDecoder decoder("notes.txt");
  std::string text;
  decoder.decode(bytes.substr(0, first_block), false, text);
  for (size_t at = first_block; at < bytes.size(); ++at) {
    decoder.decode(bytes.substr(at, 1), false, text);
  }
  decoder.decode("", true, text);
  return text;
}

TEST(Text, EveryEncodingGivesTheSameTextWhereverBlocksEnd) {
  for (const std::string_view bytes :
       {"a\nb\né😀\n"sv,
        "\xEF\xBB\xBF"
        "a\r\nb\r\né😀\r\n"sv,
        "\xFF\xFE"
        "a\0\r\0\n\0b\0\n\0\xE9\0\x3D\xD8\x00\xDE\n\0"sv,
        "\xFF\xFE\0\0"
        "a\0\0\0\n\0\0\0b\0\0\0\n\0\0\0\xE9\0\0\0\0\xF6\1\0\n\0\0\0"sv,
        "\0\0\xFE\xFF\0\0\0a\0\0\0\n\0\0\0b\0\0\0\n\0\0\0\xE9\0\1\xF6\0\0\0\0\n"sv,
        "\xFE\xFF\0a\0\n\0b\0\n\0\xE9\xD8\x3D\xDE\x00\0\n"sv, "a\rb\ré😀\r"sv}) {
    for (size_t first = 4; first <= bytes.size(); ++first) {
      EXPECT_EQ(decoded(bytes, first), "a\nb\né😀\n") << excerpt(bytes) << first;
    }
  }
}

TEST(Text, ALoneReturnAmongOtherLineEndsIsKept) {
  EXPECT_EQ(decoded("a\nb\rc\r\r\n\r", 4), "a\nb\rc\r\n\r");
  EXPECT_EQ(decoded("", 0), "");
}

TEST(Text, BrokenWideTextIsNamed) {
  EXPECT_TRUE(mentions(error_of([] {
                         decoded(
                             "\xFF\xFE"
                             "a\0b"sv,
                             4);
                       }),
                       {"notes.txt", "cut"}));
  EXPECT_TRUE(mentions(error_of([] {
                         decoded(
                             "\xFF\xFE\x3D\xD8"
                             "a\0"sv,
                             4);
                       }),
                       {"half"}));
  EXPECT_TRUE(mentions(error_of([] { decoded("\xFF\xFE\0\0\0\0\x11\0"sv, 4); }), {"UTF-32"}));
}

TEST(Text, OtherBytesAreRefusedWithTheirLine) {
  const std::string_view latin = "one\ntwo\nun caf\xE9 noir\n";
  for (size_t first = 4; first <= latin.size(); ++first) {
    EXPECT_TRUE(mentions(error_of([&] { decoded(latin, first); }),
                         {"notes.txt, line 3:", "not UTF-8", "iconv"}));
  }
  EXPECT_TRUE(mentions(error_of([&] { decode_text(latin, "a"); }), {"after 'un caf'"}));
  EXPECT_TRUE(mentions(error_of([] { decode_text("a\n\xC3", "a"); }), {"line 2:"}));
  EXPECT_TRUE(mentions(error_of([] { decode_text("a\0b\0"sv, "a"); }), {"byte-order mark"}));
  EXPECT_EQ(decode_text(latin, "a", Unmarked::any_bytes), latin);
  EXPECT_EQ(decode_text("+/v8 is ASCII", "a"), "+/v8 is ASCII");
}

TEST(Text, LongTextKeepsEveryCharacter) {
  std::string utf8;
  std::string utf16 = "\xFF\xFE";
  for (int k = 0; k < 100'000; ++k) {
    utf8 += "é😀a";
    utf16 += "\xE9\0\x3D\xD8\x00\xDE\x61\0"sv;
  }
  EXPECT_TRUE(decode_text(utf8, "a") == utf8);
  EXPECT_TRUE(decode_text(utf16, "a") == utf8);
}

TEST(Json, AStringEndsAtItsFirstQuoteThatIsNotEscaped) {
  EXPECT_EQ(first_lexeme_size(R"("", 1)"), 2);
  EXPECT_EQ(first_lexeme_size(R"("a\"b", 1)"), 6);
  EXPECT_EQ(first_lexeme_size(R"("a\\", "b")"), 5);
  EXPECT_EQ(first_lexeme_size(R"("a\\\")"), 6);
  EXPECT_EQ(find_closing_quote(R"("a\"b")", 3), 5);
  EXPECT_EQ(find_closing_quote(R"("a\")", 1), std::string_view::npos);
}

TEST(Json, WrittenTextKeepsOrderStringsAndEveryDigit) {
  const OrderedJson value{{"z", "a,\nb\xFF"},
                          {"a", {0.1 + 0.2, std::nan(""), stored_number(-HUGE_VAL)}},
                          {"e", OrderedJson::array()}};
  EXPECT_EQ(json_text(value),
            R"({"z": "a,\nb�", "a": [0.30000000000000004, null, "-inf"], "e": []})");
  EXPECT_EQ(json_text(value["a"], JsonSpacing::none), R"([0.30000000000000004,null,"-inf"])");
}

TEST(Text, ExcerptsAreShortAndPrintable) {
  EXPECT_EQ(excerpt("a\x1B[0m"), "'a\\x1b[0m'");
  EXPECT_EQ(excerpt(std::string(500, 'x')), "'" + std::string(60, 'x') + "...'");
}

}  // namespace
}  // namespace bevatron::test
