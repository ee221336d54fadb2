// Hugging Face folders as other trainers leave them. The expected ids are those of transformers
// 5.27. In tests/fixtures/folders, `model` and `pieces` are whole, and the others lie over `model`.

#include <cstring>

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

class Folders : public ::testing::Test, protected Workspace {
 protected:
  using Ids = std::vector<uint16_t>;

  Folders() {
    succeed(
        fmt::format("cp -r '{}'/* . && for c in stops prefix pad head; do cp -rn model/. $c; done",
                    source_path("tests/fixtures/folders").string()));
    write("chat.jsonl", R"({"prompt": "Hi", "completion": "Ho"})");
  }

  Outcome preprocess(std::string_view flags, std::string_view text) const {
    write("one.jsonl", fmt::format(R"({{"text": "{}"}})", text));
    return run(fmt::format(
        "bevatron preprocess --input one.jsonl --output-prefix one --append-eod --overwrite {}",
        flags));
  }

  Ids document(std::string_view flags, std::string_view text = "Hi") const {
    const Outcome outcome = preprocess(flags, text);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    const std::string bytes = contents_of(path() / "one_text_document.bin");
    Ids ids(bytes.size() / 2);
    std::memcpy(ids.data(), bytes.data(), bytes.size());
    return ids;
  }

  Outcome generate(std::string_view flags) const {
    return run(fmt::format(
        "bevatron generate --prompt Hi --temperature 0 --tokens 6 --json --load {}", flags));
  }

  /// One step that changes no weight, saved in `tuned`.
  void tune(std::string_view flags) const {
    succeed(fmt::format(
        "bevatron train --finetune --save tuned --mock-data --seq-length 8 --micro-batch-size 1 "
        "--save-interval 1 --train-iters 1 --lr 1e-12 --eval-iters 0 --load {}",
        flags));
  }

  static constexpr const char* kStopped = "[198, 140]";
  static constexpr const char* kUnstopped = "[198, 140, 140, 140, 140, 140]";
};

TEST_F(Folders, EveryDeclaredIdStopsGenerationAfterTrainingAndEachExport) {
  EXPECT_TRUE(mentions(generate("model").out, {kUnstopped}));
  EXPECT_TRUE(mentions(generate("stops").out, {kStopped}));
  tune("stops");
  EXPECT_TRUE(mentions(generate("tuned").out, {kStopped}));
  for (const char* format : {"hf", "native", "megatron"}) {
    succeed(fmt::format("bevatron convert --load tuned --save {0} --to {0}", format));
    EXPECT_TRUE(mentions(generate(format).out, {kStopped})) << format;
  }
}

TEST_F(Folders, TheIdsOfConfigJsonOutliveAnotherFoldersTokenizer) {
  succeed(R"(cp -r model listed && sed -i -e 's/"eos_token_id": 256/"eos_token_id": [256, 140]/' )"
          R"(-e 's/"pad_token_id": null/"pad_token_id": 257/' listed/config.json)");
  EXPECT_TRUE(mentions(generate("listed").out, {kStopped}));
  tune("listed --tokenizer-type HuggingFaceTokenizer --tokenizer-model model");
  EXPECT_TRUE(mentions(generate("tuned").out, {kStopped}));
  succeed("bevatron convert --load tuned --save out --to hf");
  EXPECT_TRUE(
      mentions(succeed("tr -d ' \\n' <out/config.json").out,
               {R"("eos_token_id":[256,140])", R"("bos_token_id":259)", R"("pad_token_id":257)"}));
}

TEST_F(Folders, AddedTokensBesideASentencePieceModelCountAndAreExported) {
  EXPECT_EQ(document("--load pieces", "<|im_start|>"), (Ids{351, 350}));
  tune("pieces");
  succeed("bevatron convert --load tuned --save out --to hf");
  EXPECT_EQ(document("--load out", "<|im_start|>"), (Ids{351, 350}));
}

TEST_F(Folders, TheClassAppliesItsSettings) {
  EXPECT_EQ(document("--load prefix"), (Ids{32, 72, 105, 256}));
  write("prefix/tokenizer_config.json", R"({"tokenizer_class": "CohereTokenizer"})");
  EXPECT_TRUE(mentions(preprocess("--load prefix", "Hi").err,
                       {"tokenizer_config.json", "CohereTokenizer", "PreTrainedTokenizerFast"}));
}

TEST_F(Folders, DocumentsGetTheStartTokenThatMegatronGivesThem) {
  const std::string named = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model model";
  EXPECT_EQ(document(named), (Ids{259, 72, 105, 256}));
  EXPECT_EQ(document(named + " --tokenizer-hf-no-include-special-tokens"), (Ids{72, 105, 256}));

  const auto pieces = [&](std::string_view type, std::string_view text) {
    return document(
        fmt::format("--tokenizer-type {} --tokenizer-model pieces/tokenizer.model", type), text);
  };
  Ids plain = pieces("GPTSentencePieceTokenizer", "Hi");
  EXPECT_NE(plain.front(), 1);
  plain.insert(plain.begin(), 1);
  EXPECT_EQ(pieces("Llama2Tokenizer", "Hi"), plain);
  EXPECT_EQ(pieces("SentencePieceTokenizer", "<SEP></s><PAD>"), (Ids{351, 2, 354, 352}));
}

TEST_F(Folders, AnAddedTokenWithoutAnEmbeddingIsAnErrorOnlyInAText) {
  const Outcome outcome = generate("pad");
  EXPECT_TRUE(mentions(outcome.out, {kUnstopped}));
  EXPECT_TRUE(mentions(outcome.err, {"warning", "'<pad>'"}));
  tune("pad");
  succeed("bevatron convert --load tuned --save out --to hf --tokenizer-model pad");
  EXPECT_TRUE(mentions(generate("out").out, {kUnstopped}));

  write("chat.jsonl", R"({"prompt": "Hi", "completion": "a<pad>"})");
  const std::string records =
      "bevatron train --load pad --finetune --dataset LLama-SFT --epochs 1 --micro-batch-size 1 "
      "--lr 1e-4 --eval-iters 0 --train-data chat.jsonl";
  for (const Outcome& refused :
       {generate("pad --prompt '<pad>'"), preprocess("--load pad", "<pad>"), run(records)}) {
    EXPECT_EQ(refused.status, 1);
    EXPECT_TRUE(mentions(refused.err, {"the text has the token '<pad>'", "260"}));
  }
  succeed(records + " --extra-vocab-size 0");
  EXPECT_TRUE(mentions(generate("model --tokenizer-model pieces").err, {"352 ids", "only 260"}));
}

TEST_F(Folders, AValueHeadCostsAWarning) {
  const Outcome outcome = generate("head");
  EXPECT_TRUE(mentions(outcome.out, {kUnstopped}));
  EXPECT_TRUE(mentions(outcome.err, {"warning", "v_head"}));
}

TEST_F(Folders, AnOversizedFileIsRefusedUnread) {
  for (const char* file :
       {"config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"}) {
    succeed(fmt::format("rm -rf large && cp -r model large && truncate -s 200M large/{}", file));
    const Outcome outcome = run("bevatron generate --load large --prompt Hi");
    EXPECT_TRUE(mentions(outcome.err, {file, "is larger than the"}));
  }
  succeed("truncate -s 200M format.json");
  EXPECT_TRUE(mentions(run("bevatron generate --load model --sft-template format.json").err,
                       {"format.json", "is larger than the"}));
}

}  // namespace
}  // namespace bevatron::test
