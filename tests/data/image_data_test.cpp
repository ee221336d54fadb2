#include "data/sources/image_source.h"

#include <algorithm>
#include <set>

#include "data/energon_sets.h"
#include "data/multimodal/blend_order.h"
#include "data/multimodal/image_prompt.h"
#include "data/multimodal/llava_import.h"
#include "data/multimodal/markers.h"
#include "support/files.h"
#include "support/images.h"
#include "support/messages.h"

namespace bevatron::test {
namespace {

constexpr std::string_view kQuestions =
    "image: png, context: 'json[q]', answers: 'json[a]', answer_weights: 'json[w]'";

/// With "#" for an embedding, and each trained token in upper case.
std::string spelled(const Sample& sample) {
  std::string text;
  for (size_t at = 0; at < sample.tokens.size(); ++at) {
    const int token = sample.tokens[at];
    const char letter = token == 256 ? '$' : (token == 0 ? '#' : static_cast<char>(token));
    const bool trained = at > 0 && sample.loss_mask[at - 1] != 0;
    EXPECT_TRUE(at == 0 || sample.labels[at - 1] == token);
    text += trained ? static_cast<char>(std::toupper(letter)) : letter;
  }
  return text;
}

TarSample question(const std::string& name, const std::string& json) {
  return {name, {{"png", png_file(4, 2, 0)}, {"json", json}}};
}

/// Two embeddings a tile, and turns without any wording.
class ImageRun : public testing::Test {
 protected:
  std::unique_ptr<BatchSource> open(Part part = Part::train) {
    OpenParts parts =
        image_source(data)->open({.seq_length = 200}, only_for<int64_t>(part, 1), log.log());
    return std::move(parts[static_cast<size_t>(part)]);
  }

  /// What the first `count` samples say.
  std::multiset<std::string> texts(int64_t count) {
    const auto source = open();
    std::multiset<std::string> found;
    for (int64_t number = 0; number < count; ++number)
      found.insert(spelled(source->sample(number)));
    return found;
  }

  std::set<std::string> wordings() {
    const std::multiset<std::string> all = texts(40);
    return {all.begin(), all.end()};
  }

  void write_numbered(int count, const std::set<int>& broken) {
    std::vector<TarSample> samples;
    for (int at = 0; at < count; ++at) {
      samples.push_back(question(fmt::format("n{}", at), fmt::format(R"({{"q":"","a":{}}})", at)));
      if (broken.contains(at)) samples.back().members[0].contents.resize(50);
    }
    write_energon_set(data.path, "VQASample", kQuestions, samples);
  }

  TempFolder folder;
  RecordedLog log;
  ImageData data{.path = folder / "set",
                 .format = {.tiling = {2, 2}, .patch = 2, .embeddings_per_tile = 2}};
};

using TextSet = std::set<std::string>;

TEST_F(ImageRun, CaptionsDrawAPromptAndNeedTheList) {
  write_energon_set(data.path, "CaptioningSample", "image: png, caption: txt",
                    {{"a", {{"png", png_file(2, 2, 0)}, {"txt", " cat\r\n"}}}});
  EXPECT_TRUE(
      mentions(error_of([&] { texts(1); }), {"CaptioningPretraining.raw", "--prompt-path"}));
  data.prompt_file =
      folder.write("p.json", R"({"": "", "CaptioningPretraining": {"raw": ["p", "q"]}})");
  EXPECT_EQ(wordings(), (TextSet{"##\np\nCAT$", "##\nq\nCAT$"}));
}

TEST_F(ImageRun, QuestionsFollowTheirKeyAndDrawAnswersByWeight) {
  data.prompt_file = folder.write("p.json", R"({"VQASFT": {"docvqa": ["read {}!"]}})");
  write_energon_set(
      data.path, "VQASample", kQuestions,
      {question("docvqa1", R"({"q":"it","a":"x"})"), question("llava1", R"({"q":"it","a":"y"})"),
       question("c", R"({"q":"is <image>?","a":["a","b","c"],"w":[1,0,1]})")});
  EXPECT_EQ(wordings(), (TextSet{"##\nread it!X$", "##\nY$", "is ##?A$", "is ##?C$"}));
}

TEST_F(ImageRun, AnswersThatAreCutAreCounted) {
  write_energon_set(data.path, "VQASample", kQuestions,
                    {question("a", R"({"q":"","a":"x"})"),
                     question("b", fmt::format(R"({{"q":"","a":"{:y<300}"}})", ""))});
  texts(4);
  EXPECT_TRUE(mentions(log.warnings, {"--decoder-seq-length", "2 of 4 samples read lost the end"}));
}

TEST_F(ImageRun, OcrHasThreeTasks) {
  data.prompt_file = folder.write("p.json", R"({"DocPretraining": {"raw": ["r"], "ocr_multi": ["m"],
      "referring_grounding": ["find {}"], "grounded_ocr": ["at {}"]}})");
  write_energon_set(data.path, "OCRSample",
                    "image: png, text: 'json[t]', words_boxes: 'json[b]', words_text: 'json[w]'",
                    {question("pdfa", R"({"t":" page<image> "})"),
                     question("multi", R"({"t":"","b":[[1,2,3,4,5,6,7,8]],"w":["w"]})"),
                     question("one", R"({"t":"w","b":[1,2,3,4]})")});
  EXPECT_EQ(wordings(),
            (TextSet{"##\nrPAGE$", "##\nm<REF>W</REF><QUAD>(1,2),(3,4),(5,6),(7,8)</QUAD>$",
                     "##\nfind w<BOX>(1,2),(3,4)</BOX>$", "##\nat <box>(1,2),(3,4)</box>W$"}));
}

TEST_F(ImageRun, ABrokenSampleIsNamedAndReplacedAndMovesNoOther) {
  write_numbered(10, {});
  std::vector<std::string> whole;
  for (const auto source = open(); whole.size() < 20;) {
    whole.push_back(spelled(source->sample(std::ssize(whole))));
  }
  write_numbered(10, {3});
  auto source = open();
  for (int64_t number = 19; number >= 0; --number) {
    const std::string text = spelled(source->sample(number));
    EXPECT_EQ(text == whole[number], whole[number] != "##\n3$") << number;
    EXPECT_FALSE(text.empty());
  }
  source.reset();
  EXPECT_TRUE(mentions(log.warnings, {"s.tar/n3", "PNG image is broken", "(1 different)"}));
}

TEST_F(ImageRun, StopsIfMostSamplesAreBrokenButNotAtHalf) {
  write_numbered(4, {0, 1});
  EXPECT_EQ(texts(300).size(), 300);
  write_numbered(4, {0, 1, 2});
  EXPECT_TRUE(mentions(error_of([&] { texts(4); }), {"most samples", "set (train)", "broken"}));
}

TEST_F(ImageRun, PacksLlavaRecordsAndLeavesOutThoseWithoutTheirImage) {
  folder.write("é 1.png", png_file(4, 2, 1));
  folder.write("2.png", png_file(2, 2, 2));
  const auto record = [](std::string_view image, std::string_view words) {
    return fmt::format(R"({{"image": {}, "conversations": [{{"from": "human", "value": "{}"}}, )"
                       R"({{"from": "gpt", "value": "a"}}]}})"
                       "\r\n",
                       image, words);
  };
  const Path input =
      folder.write("r.jsonl", record(R"(["é 1.png", "2.png"])", "<image-2>,<image-1>?") +
                                  record("null", "q") + record(R"("3.png")", "lost"));
  const LlavaImport config{{input}, folder.path(), data.path};
  import_llava(config, log.log());
  EXPECT_TRUE(mentions(log.warnings, {"r.jsonl:3", "3.png"}));
  data.format.tiling.max_tiles = 2;
  data.format.tile_tags = true;
  data.format.last_tile_tag = "<z>";
  EXPECT_EQ(texts(2), (std::multiset<std::string>{"<z>##,<tile_1>##<z>##?A$", "qA$"}));
  EXPECT_TRUE(mentions(error_of([&] { import_llava(config, {}); }), {"not an empty folder"}));

  folder.write("r.jsonl", record(R"("3.png")", "lost"));
  EXPECT_TRUE(mentions(error_of([&] { import_llava({{input}, folder.path(), folder / "b"}, {}); }),
                       {"1 of 1 records", "nothing is written"}));
  EXPECT_FALSE(exists(folder / "b") || exists(folder / "b.partial"));
}

TEST_F(ImageRun, APromptIsTheStartOfATrainingSample) {
  data.format.prompt_format = "qwen2p0";
  data.format.before_image = "<i>";
  write_energon_set(data.path, "VQASample", kQuestions, {question("a", R"({"q":"q","a":"x"})")});
  const std::vector images{folder.write("a.png", png_file(4, 2, 0))};
  const Sample asked = encode_image_prompt(data.format, {}, images, {{Role::user, "q"}}).sample;
  EXPECT_TRUE(spelled(asked).ends_with("user\n<i>##\nq<|im_end|>\n<|im_start|>assistant\n"));
  const Sample trained = open()->sample(0);
  EXPECT_TRUE(std::equal(asked.tokens.begin(), asked.tokens.end(), trained.tokens.begin()));
  EXPECT_TRUE(std::ranges::equal(asked.tiles.at(0).patches.values<float>(),
                                 trained.tiles.at(0).patches.values<float>()));
}

TEST(Markers, AreMatchedWithImagesOrRefused) {
  const auto placed = [](const std::string& words, size_t images) {
    Conversation turns{{Role::user, words}};
    const std::vector<size_t> shown = place_images(turns, images);
    return std::pair(turns[0].content, shown);
  };
  using Placed = std::pair<std::string, std::vector<size_t>>;
  EXPECT_EQ(placed("a<image>", 3), Placed("<image><image>\na<image>", {0, 1, 2}));
  EXPECT_EQ(placed("<image><image>", 1), Placed("<image><image>", {0, 0}));
  EXPECT_EQ(placed("<image-3><image-x>", 3), Placed("<image><image-x>", {2}));
  EXPECT_TRUE(mentions(error_of([&] { placed("<image-0>", 1); }), {"count from 1"}));
  EXPECT_TRUE(mentions(error_of([&] { placed("<image>", 0); }), {"1 <image> markers for 0"}));
}

TEST(BlendOrder, DrawsByWeightAndFinishesEachPassBeforeTheNext) {
  const std::vector<int64_t> sizes{1, 7, 1000};
  const BlendOrder order({0.1, 0.3, 0.6}, sizes, {5});
  const BlendPick late = BlendOrder({0.1, 0.3, 0.6}, sizes, {5}).at(4500);
  std::vector<std::vector<int64_t>> records(3);
  for (int64_t place = 0; place < 4500; ++place) {
    const BlendPick pick = order.at(place);
    records[pick.source].push_back(pick.record);
  }
  EXPECT_EQ(order.at(4500), late);
  EXPECT_NEAR(records[0].size(), 450, 80);
  EXPECT_NEAR(records[1].size(), 1350, 125);
  for (const size_t source : {1, 2}) {
    const int64_t size = sizes[source];
    const auto first = records[source].begin();
    for (auto pass = first; records[source].end() - pass >= size; pass += size) {
      const std::set<int64_t> seen(pass, pass + size);
      EXPECT_EQ(std::ssize(seen), size);
      EXPECT_EQ(*seen.rbegin(), size - 1);
    }
    EXPECT_FALSE(std::equal(first, first + size, first + size));
  }
}

}  // namespace
}  // namespace bevatron::test
