#include <nlohmann/json.hpp>

#include "data/energon/braces.h"
#include "data/energon/fields.h"
#include "data/energon/web_dataset.h"
#include "data/energon_sets.h"
#include "support/files.h"
#include "support/messages.h"
#include "support/process.h"

namespace bevatron::test {
namespace {

using Names = std::vector<std::string>;

constexpr std::string_view kCaptions = "image: jpg, caption: txt";

std::vector<TarSample> named(const Names& names) {
  std::vector<TarSample> samples;
  for (const std::string& name : names) samples.push_back({name, {{"jpg", "j"}, {"txt", name}}});
  return samples;
}

Names names_in(const Path& folder) {
  const WebDataset set(read_catalog(folder, "train").at(0));
  Names names;
  for (int64_t at = 0; at < set.size(); ++at)
    names.push_back(read_tar_sample(set.read(at).bytes).name);
  return names;
}

TEST(Braces, ExpandAsInAShell) {
  EXPECT_EQ(expand_braces("s{08..10}.tar"), (Names{"s08.tar", "s09.tar", "s10.tar"}));
  EXPECT_EQ(expand_braces("{a,b}{9..10}"), (Names{"a9", "a10", "b9", "b10"}));
  EXPECT_EQ(expand_braces("{x}{"), (Names{"{x}{"}));
  EXPECT_TRUE(mentions(error_of([] { expand_braces("{0..2000}{0..2000}"); }), {"more than"}));
}

TEST(Tar, GroupsWhatTheTarProgramPacksInAnyFormat) {
  const TempFolder folder;
  const std::string deep = "é." + std::string(120, 'd');
  create_folder(folder / deep);
  for (const std::string name : {"a.0.JPG", "a.txt", "._b.txt", "b.txt", "README"}) {
    folder.write(Path(deep) / name, name);
  }
  for (const std::string_view format : {"gnu", "pax", "ustar"}) {
    const Outcome packed =
        run(fmt::format("tar cf t.tar --format={} --no-recursion {} {}", format,
                        format == "ustar" ? "" : deep,
                        fmt::format("{0}/a.* {0}/._b.txt {0}/b.txt {0}/README", deep)),
            folder.path());
    ASSERT_EQ(packed.status, 0) << packed.err;
    const MappedFile tar(folder / "t.tar");
    const std::vector<uint64_t> offsets = index_tar(tar.bytes());
    ASSERT_EQ(offsets.size(), 3) << format;
    const auto sample = [&](size_t at) {
      return read_tar_sample(tar.bytes().subspan(offsets[at], offsets[at + 1] - offsets[at]));
    };
    EXPECT_EQ(sample(0).name, deep + "/a");
    ASSERT_EQ(sample(0).members.size(), 2);
    EXPECT_EQ(sample(0).members[0].extension, "0.JPG");
    ASSERT_EQ(sample(1).members.size(), 1);
    EXPECT_EQ(sample(1).members[0].contents, "b.txt");
  }
}

TEST(WebDataset, ReadsShardsWithOrWithoutAnIndexAndLeavesOutWhatIsExcluded) {
  const TempFolder folder;
  write_energon_set(folder.path(), "CaptioningSample", kCaptions, {});
  write_tar(folder / "p/0.tar", named({"a", "b", "c", "d"}));
  write_tar(folder / "p/1.tar", named({"e"}));
  write_tar(folder / "p/2.tar", named({"f", "g"}));
  folder.write(".nv-meta/.info.json",
               R"({"shard_counts": {"p/0.tar": 4, "p/1.tar": 1, "p/2.tar": 2}})");
  folder.write(
      ".nv-meta/split.yaml",
      "\xEF\xBB\xBF"
      "exclude: [p/1.tar, 'p/0.tar/{a,c}']\r\nsplit_parts:\r\n  train: ['p/{0..2}.tar']\r\n");
  EXPECT_EQ(names_in(folder.path()), (Names{"b", "d", "f", "g"}));
  std::filesystem::remove(folder / "p/2.tar.idx");
  EXPECT_EQ(names_in(folder.path()), (Names{"b", "d", "f", "g"}));
}

TEST(WebDataset, NamesAShardThatIsMissingShortOrMiscounted) {
  const TempFolder folder;
  write_energon_set(folder.path(), "CaptioningSample", kCaptions, named({"a", "b"}));
  const auto error = [&] { return error_of([&] { names_in(folder.path()); }); };
  std::filesystem::resize_file(folder / "s.tar", 2500);
  EXPECT_TRUE(mentions(error(), {"s.tar is cut short"}));
  write_tar(folder / "s.tar", named({"a"}));
  EXPECT_TRUE(mentions(error(), {"s.tar", "holds 1 samples", "says 2"}));
  std::filesystem::remove(folder / "s.tar");
  EXPECT_TRUE(mentions(error(), {"s.tar does not exist", "exclude"}));
}

TEST(WebDataset, NamesAFileThatChangesWhileInUse) {
  const TempFolder folder;
  const Path tar = folder / "s.tar";
  const auto error_after = [&](int64_t reads, const std::function<void()>& change) {
    write_energon_set(folder.path(), "CaptioningSample", kCaptions, named({"a", "b"}));
    for (const Path& file : {tar, tar_index_path(tar)}) {
      last_write_time(file, last_write_time(file) - std::chrono::hours(1));
    }
    const WebDataset set(read_catalog(folder.path(), "train").at(0));
    for (int64_t at = 0; at < reads; ++at) set.read(at);
    change();
    return error_of([&] { set.read(1); });
  };
  const auto zero = [](const Path& file) {
    const std::string zeros(file_size(file), '\0');
    File::create(file).write(zeros);
  };
  for (const int64_t reads : {0, 1}) {
    EXPECT_TRUE(
        mentions(error_after(reads, [&] { resize_file(tar, 100); }), {"s.tar was changed"}));
    EXPECT_TRUE(mentions(error_after(reads, [&] { zero(tar); }), {"s.tar was changed"}));
    EXPECT_TRUE(mentions(error_after(reads, [&] { remove(tar); }), {"s.tar was removed"}));
  }
  EXPECT_TRUE(
      mentions(error_after(1, [&] { write_tar(tar, named({"c", "d"})); }), {"s.tar was changed"}));
  EXPECT_TRUE(
      mentions(error_after(0, [&] { zero(tar_index_path(tar)); }), {"s.tar.idx was changed"}));
}

std::string repeated(std::string_view text, int count) {
  std::string all;
  for (int at = 0; at < count; ++at) all += text;
  return all;
}

TEST(Catalog, RefusesYamlThatWouldTakeLongAndNamesTheCause) {
  const TempFolder folder;
  const auto error = [&](const std::string& text) {
    return error_of([&] { read_catalog(folder.write("m.yaml", text), "train"); });
  };
  EXPECT_TRUE(mentions(error("#" + std::string(5 << 20, ' ')), {"m.yaml", "4.0 MiB"}));
  EXPECT_TRUE(mentions(error("splits: [" + repeated("0,", 300'000) + "0]"), {"m.yaml", "250,000"}));
  EXPECT_TRUE(mentions(error("splits:\n" + repeated("-\n", 300'000)), {"m.yaml", "250,000"}));
  for (const int depth : {40, 10'000}) {
    EXPECT_TRUE(
        mentions(error(repeated("[", depth) + repeated("]", depth)), {"m.yaml", "32 deep"}));
  }
  EXPECT_TRUE(mentions(error("splits: &a {<<: *a}"), {"m.yaml", "its own anchor"}));
  const std::string many = "b: [" + repeated("*a,", 2000) + "0]";
  EXPECT_TRUE(mentions(error("a: &a [" + repeated("0,", 2000) + "0]\n" + many), {"aliases in"}));
  EXPECT_TRUE(mentions(error("a: &a " + std::string(10'000, 'x') + "\n" + many), {"aliases in"}));
}

TEST(Catalog, LimitsWhatBracesAndRepeatedReferencesStandFor) {
  const TempFolder folder;
  write_energon_set(folder / "a", "CaptioningSample", kCaptions, named({"a"}));
  const auto error = [&](const std::string& excluded, int references) {
    folder.write("a/.nv-meta/split.yaml",
                 fmt::format("split_parts: {{train: [s.tar]}}\nexclude: ['{}']", excluded));
    const Path blend = folder.write(
        "m.yaml", "splits:\n train:\n  datasets:\n" + repeated("  - path: a\n", references));
    return error_of([&] { read_catalog(blend, "train"); });
  };
  const std::string name(4000, 'x');
  EXPECT_TRUE(mentions(error("{0..999999}" + name, 1), {"split.yaml", "64.0 MiB of names"}));
  EXPECT_TRUE(mentions(error("{0..999}" + name, 1000), {"split.yaml", "reached too often"}));
}

TEST(Catalog, MultipliesNestedWeightsAndLetsOuterSubflavorsWin) {
  const TempFolder folder;
  write_energon_set(folder / "a", "CaptioningSample", kCaptions, named({"a"}));
  write_energon_set(folder / "in/b", "CaptioningSample", kCaptions, named({"b"}));
  folder.write("in/inner.yaml", R"(__class__: MetadatasetV2
splits:
  other:
    blend:
      - &first {path: b, split_part: val, subflavors: {x: true, y: true}}
      - {<<: *first, path: ../a, weight: 2}
      - {path: absent, weight: 0}
)");
  const Path outer = folder.write("outer.yaml", R"(splits:
  train:
    datasets:
      - {path: a, weight: 1.}
      - {path: in/inner.yaml, weight: 3, split_part: other, subflavors: {x: False}}
)");
  const std::vector<DatasetEntry> entries = read_catalog(outer, "train");
  ASSERT_EQ(entries.size(), 3);
  EXPECT_DOUBLE_EQ(entries[0].weight, 0.25);
  EXPECT_DOUBLE_EQ(entries[1].weight, 0.25);
  EXPECT_DOUBLE_EQ(entries[2].weight, 0.5);
  EXPECT_EQ(entries[1].folder, folder / "in/b");
  EXPECT_EQ(entries[2].flavors, (decltype(DatasetEntry::flavors){"y"}));
  EXPECT_TRUE(read_catalog(outer, "val").empty());
}

TEST(Catalog, NamesTheLineOfWhatItCannotFollow) {
  const TempFolder folder;
  write_energon_set(folder / "a", "CaptioningSample", kCaptions, named({"a"}));
  const auto error = [&](std::string_view split) {
    const Path file = folder.write("m.yaml", fmt::format("splits:\n  train:\n    {}\n", split));
    return error_of([&] { read_catalog(file, "train"); });
  };
  EXPECT_TRUE(mentions(error("datasets: [{path: m.yaml}]"), {"m.yaml, line 3", "in a circle"}));
  EXPECT_TRUE(mentions(error("datasets: [{path: <path to coco>}]"), {"coco>", "does not exist"}));
  EXPECT_TRUE(mentions(error("datasets: [{path: a, weight: lots}]"), {"`weight`", "lots"}));
  EXPECT_TRUE(mentions(error("datasets: [{path: a, subset: 1}]"), {"`subset` is not supported"}));
  EXPECT_TRUE(mentions(error("blend_epochized: [{path: a}]"), {"`blend_epochized`", "blend"}));
  EXPECT_TRUE(mentions(error("{path: a, split_part: test}"), {"no `test` split"}));
  EXPECT_TRUE(mentions(error("{path: a, subflavors: {augmentation: True}}"), {"`augmentation`"}));
  EXPECT_TRUE(mentions(error("datasets: [}"), {"m.yaml, line 3", "not valid YAML"}));
  EXPECT_TRUE(mentions(error("datasets:\n\t- path: a"), {"line 4 has a tab"}));
}

TEST(Catalog, RefusesAPythonLoaderUntilAFieldMapStandsBesideIt) {
  const TempFolder folder;
  write_energon_set(folder.path(), "VQASample", "image: jpg", named({"a"}));
  const auto error = [&] { return error_of([&] { read_catalog(folder.path(), "train"); }); };
  EXPECT_TRUE(mentions(error(), {"`field_map` has no `context`"}));
  folder.write(".nv-meta/dataset.yaml", "__class__: VQAWebdataset\nsample_loader: s.py:load\n");
  EXPECT_TRUE(mentions(error(), {"dataset.yaml, line 2", "Python", "field_map", "bevatron.yaml"}));
  folder.write(".nv-meta/bevatron.yaml",
               "__class__: VQAWebdataset\nfield_map: {image: jpg, context: txt, answers: txt}\n");
  EXPECT_EQ(read_catalog(folder.path(), "train").at(0).type, SampleType::question);
}

TEST(FieldMap, PrefersTheCaseThatItNames) {
  const TarSample sample{"s", {{"jpg", "small"}, {"JPG", "large"}, {"Txt", "t"}, {"PNG", "p"}}};
  const std::map<std::string, std::string> map{
      {"upper", "JPG"}, {"lower", "jpg"}, {"text", "Txt"}, {"other", "png"}, {"all", "*"}};
  const SampleFields fields(sample, map);
  EXPECT_EQ(fields.images("upper"), std::vector<std::string_view>{"large"});
  EXPECT_EQ(fields.images("lower"), std::vector<std::string_view>{"small"});
  EXPECT_EQ(fields.images("other"), std::vector<std::string_view>{"p"});
  EXPECT_EQ(fields.images("all").size(), 3);
  EXPECT_EQ(fields.text("text"), "t");
}

TEST(FieldMap, FollowsKeysAndFallbacks) {
  const TarSample sample{
      "s", {{"png", "P"}, {"1.jpg", "J"}, {"json", R"([{"value": "a"}, {"n": 7}])"}, {"cls", "3"}}};
  const std::map<std::string, std::string> map{
      {"image", "jpg,png"}, {"all", "*"},   {"first", "json[0][value]"},        {"class", "cls"},
      {"absent", "webp"},   {"raw", "png"}, {"last", "txt,json[5],json[-1][n]"}};
  const SampleFields fields(sample, map);
  EXPECT_EQ(fields.images("image"), std::vector<std::string_view>{"P"});
  EXPECT_EQ(fields.images("all"), (std::vector<std::string_view>{"P", "J"}));
  EXPECT_EQ(fields.text("first"), "a");
  EXPECT_EQ(fields.text("last"), "7");
  EXPECT_EQ(fields.value("class"), 3);
  EXPECT_TRUE(mentions(error_of([&] { fields.images("absent"); }), {"absent: webp", "1.jpg"}));
  EXPECT_TRUE(mentions(error_of([&] { fields.text("raw"); }), {"neither text nor JSON"}));
}

}  // namespace
}  // namespace bevatron::test
