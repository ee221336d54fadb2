// Small vocabularies whose ids follow from the rules; tests/oracles compares with the real
// libraries.

#include "data/tokenizer.h"

#include <gtest/gtest.h>

#include "data/datasets.h"
#include "data/tokenizers/pattern.h"
#include "data/tokenizers/spelling.h"
#include "support/files.h"
#include "support/messages.h"

namespace bevatron::test {
namespace {

Ids encode(const Tokenizer& tokenizer, std::string_view text) {
  Ids ids;
  tokenizer.encode(text, ids);
  return ids;
}

TEST(Tokenizers, BytesAreTheirOwnIds) {
  const auto tokenizer = make_tokenizer({});
  EXPECT_EQ(encode(*tokenizer, "aé"), (Ids{97, 195, 169}));
  EXPECT_EQ(tokenizer->decode(Ids{97, 256, 195}), "a\xC3");
  EXPECT_EQ(tokenizer->vocab_size(), 257);
}

TEST(Tokenizers, NullReadsNumbers) {
  const auto tokenizer = make_tokenizer({.kind = TokenizerKind::null, .null_vocab_size = 10});
  EXPECT_EQ(encode(*tokenizer, " 3 10\n0"), (Ids{3, 10, 0}));
  EXPECT_EQ(tokenizer->decode(Ids{3, 0}), " 3 0");
  EXPECT_EQ(tokenizer->eod(), 10);
  EXPECT_EQ(tokenizer->vocab_size(), 11);
  for (const char* word : {"11", "-1", "3x", "99999999999"}) {
    EXPECT_TRUE(mentions(error_of([&] { encode(*tokenizer, word); }), {word, "--vocab-size 10"}));
  }
}

TEST(Pattern, KnowsRecentUnicodeAndSurvivesBrokenText) {
  std::vector<std::string_view> pieces;
  Pattern(R"(\p{L}+|\s*)").split("a\U00010D4A\u1C89 \u180E\xFF\xE2z", pieces);
  EXPECT_EQ(pieces, (std::vector<std::string_view>{"a\U00010D4A\u1C89", " ", "\u180E", "\xFF",
                                                   "\xE2", "z"}));
}

class BpeFiles : public ::testing::Test {
 protected:
  std::unique_ptr<Tokenizer> gpt2(std::string_view vocab, std::string_view merges) const {
    return make_tokenizer({.kind = TokenizerKind::gpt2_bpe,
                           .vocab_file = folder.write("vocab.json", vocab),
                           .merge_file = folder.write("merges.txt", merges)});
  }

  /// A LLaMA-like tokenizer.json with more `fields`, in which `from` is replaced by `to`.
  std::unique_ptr<Tokenizer> llama(const std::string& fields, std::string_view from = "\n",
                                   std::string_view to = "\n") const {
    const std::string json = "{" + fields + R"(,
      "added_tokens": [{"id": 9, "content": "<s>", "special": true},
                       {"id": 10, "content": "</s>", "special": true}],
      "model": {"type": "BPE", "unk_token": "<unk>", "fuse_unk": true, "byte_fallback": true,
        "vocab": {"<unk>": 0, "<0xC3>": 1, "<0xA9>": 2, "▁": 3, "a": 4, "b": 5, "▁a": 6, "ab": 7},
        "merges": [["▁", "a"], "a b"]}})";
    folder.write("tokenizer.json", replace_all(json, from, to));
    return make_tokenizer(hugging_face);
  }

  const TempFolder folder;
  const TokenizerSpec hugging_face{.kind = TokenizerKind::hugging_face, .model = folder.path()};
  const std::string vocab =
      R"({"a": 0, "b": 1, "Ġ": 2, "ab": 3, "aa": 4, "Ġab": 5, "ÿ": 6, "<|endoftext|>": 7})";
  const std::string metaspace = R"("pre_tokenizer": {"type": "Metaspace", "replacement": "▁",
                                   "prepend_scheme": "first", "split": false})";
};

TEST_F(BpeFiles, Gpt2MergesByRankThenFromTheLeft) {
  const auto tokenizer = gpt2(vocab, "\xEF\xBB\xBF#version: 0.2\r\na b\r\n\r\na a \r\nĠ ab");
  const Ids ids = encode(*tokenizer, "aab aaa  ab ab\xFF");
  EXPECT_EQ(ids, (Ids{0, 3, 2, 4, 0, 2, 5, 5, 6}));
  EXPECT_EQ(tokenizer->decode(ids), "aab aaa  ab ab\xFF");
  EXPECT_EQ(tokenizer->decode(Ids{7, 8, -1}), "<|endoftext|>");
  EXPECT_EQ(tokenizer->eod(), 7);
  EXPECT_TRUE(mentions(error_of([&] { encode(*tokenizer, "c"); }), {"no token for 'c'"}));
}

TEST_F(BpeFiles, MegabyteWordsAreTokenized) {
  const auto tokenizer = gpt2(vocab, "a a\n");
  EXPECT_TRUE(encode(*tokenizer, std::string(1 << 20, 'a')) == Ids(1 << 19, 4));
  EXPECT_EQ(encode(*tokenizer, std::string(1 << 20, ' ') + "a").size(), (1 << 20) + 1);
}

TEST_F(BpeFiles, BadGpt2FilesAreNamed) {
  const auto fault = [&](std::string_view tokens, std::string_view merges) {
    return error_of([&] { gpt2(tokens, merges); });
  };
  EXPECT_TRUE(mentions(fault(vocab, "a b\nab\n"), {"merges.txt", "line 2", "'ab'"}));
  EXPECT_TRUE(mentions(fault(vocab, "b b\n"), {"vocab.json and", "merges.txt", "'bb'"}));
  EXPECT_TRUE(mentions(fault(R"({"a": 0})", ""), {"vocab.json", "<|endoftext|>"}));
  EXPECT_TRUE(mentions(fault(R"({"a": 4000000000})", ""), {"vocab.json", "4000000000"}));
  std::string large = "{";
  for (int id = 8; id < 1000; ++id) large += fmt::format(R"("t{0}": {0},)", id);
  EXPECT_TRUE(mentions(fault(large + vocab.substr(1), "a b\n"), {"merges.txt", "cut short"}));
  EXPECT_TRUE(mentions(fault("a b", ""), {"vocab.json", "not valid JSON"}));
  EXPECT_TRUE(mentions(error_of([] { make_tokenizer({TokenizerKind::gpt2_bpe}); }), {"needs --"}));
}

TEST_F(BpeFiles, TheTwoSpellingsOfLlamaDifferAfterASpecialToken) {
  folder.write("config.json", R"({"eos_token_id": [10, 9]})");
  const auto newer = llama(metaspace);
  EXPECT_EQ(encode(*newer, "ab é中文</s>ab"), (Ids{6, 5, 3, 1, 2, 0, 10, 7}));
  EXPECT_EQ(encode(*newer, ""), Ids());
  const auto older = llama(R"("normalizer": {"type": "Sequence", "normalizers": [
      {"type": "Prepend", "prepend": "▁"},
      {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]})");
  EXPECT_EQ(encode(*older, "ab</s>ab"), (Ids{6, 5, 10, 6, 5}));
  EXPECT_EQ(older->decode(Ids{6, 1, 2, 8, 10}), " aé</s>");
  EXPECT_EQ(older->vocab_size(), 11);
}

TEST_F(BpeFiles, SpecialTokensComeFromTheFirstFileThatNamesThem) {
  EXPECT_TRUE(
      mentions(error_of([&] { llama(metaspace); }), {"eos_token", "tokenizer_config.json"}));
  folder.write("config.json", R"({"eos_token_id": 4, "bos_token_id": 9})");
  EXPECT_EQ(llama(metaspace)->eod(), 4);
  EXPECT_EQ(llama(metaspace)->bos(), std::nullopt);
  folder.write("special_tokens_map.json", R"({"eos_token": {"content": "b"}})");
  EXPECT_EQ(llama(metaspace)->eod(), 5);
  folder.write("tokenizer_config.json", R"({"eos_token": "<end>", "add_bos_token": true,
      "added_tokens_decoder": {"10": {"content": "</s>"}, "11": {"content": "<end>"}}})");
  EXPECT_EQ(llama(metaspace)->eod(), 11);
  EXPECT_EQ(llama(metaspace)->bos(), 9);
  EXPECT_EQ(tokenizer_files(hugging_face).size(), 4);

  const std::string with_template = metaspace + R"(, "post_processor": {
      "type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}],
      "special_tokens": {"<s>": {"ids": [9]}}})";
  folder.write("tokenizer_config.json", "{}");
  EXPECT_EQ(llama(with_template)->bos(), 9);
  EXPECT_TRUE(mentions(error_of([&] { llama(with_template, "[9]", "[11]"); }),
                       {"tokenizer.json", "id 11"}));
  folder.write("tokenizer_config.json", R"({"add_bos_token": false})");
  EXPECT_EQ(llama(with_template)->bos(), std::nullopt);
  folder.write("tokenizer_config.json", R"({"eos_token": "<eos>"})");
  EXPECT_TRUE(mentions(error_of([&] { llama(metaspace); }), {"tokenizer_config.json", "<eos>"}));
}

TEST_F(BpeFiles, WhatIsUnsupportedIsRefusedByName) {
  EXPECT_TRUE(
      mentions(error_of([&] { make_tokenizer(hugging_face); }), {"No such", "tokenizer.json"}));
  folder.write("config.json", R"({"eos_token_id": 10})");
  const auto fault = [&](std::string_view from, std::string_view to) {
    return error_of([&] { llama(metaspace, from, to); });
  };
  EXPECT_TRUE(mentions(fault("BPE", "Unigram"), {"tokenizer.json", "'Unigram' is not supported"}));
  EXPECT_TRUE(mentions(fault("Metaspace", "Whitespace"), {"pre-tokenizer 'Whitespace'"}));
  EXPECT_TRUE(mentions(fault("pre_tokenizer", "normalizer"), {"normalizer 'Metaspace'"}));
  EXPECT_TRUE(mentions(fault("special", "single_word"), {"single_word", "'<s>'"}));
  EXPECT_TRUE(mentions(fault("unk_token", "end_of_word_suffix"), {"end_of_word_suffix"}));
  EXPECT_TRUE(mentions(fault("\"vocab\"", "\"words\""), {"tokenizer.json", "'vocab' not found"}));
  EXPECT_TRUE(mentions(
      fault(R"("Metaspace")", R"("Split", "behavior": "Isolated", "pattern": {"Regex": "[a"})"),
      {"tokenizer.json", "pattern '[a'"}));
}

/// A model of the given pieces, after <unk>, <s>, </s> and the 256 bytes, as a protocol buffer.
std::string sentencepiece_model(std::initializer_list<std::string> pieces) {
  enum Type : char { normal = 1, unknown = 2, control = 3, byte = 6 };
  const auto field = [](char number, const std::string& bytes) {
    return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} + bytes;
  };
  const auto piece = [&](const std::string& text, Type type) {
    return field(1, field(1, text) + '\x18' + static_cast<char>(type));
  };
  std::string model = piece("<unk>", unknown) + piece("<s>", control) + piece("</s>", control);
  for (int value = 0; value < 256; ++value) model += piece(byte_piece(value), byte);
  for (const std::string& text : pieces) model += piece(text, normal);
  return model + field(2, "\x18\x02\x98\x02\x01");  // BPE, with byte fallback.
}

TEST_F(BpeFiles, SentencePieceKeepsALeadingSpaceAndHalfACharacter) {
  const auto tokenizer =
      make_tokenizer({.kind = TokenizerKind::sentencepiece,
                      .model = folder.write("pieces", sentencepiece_model({"▁", "a", "▁a"}))});
  EXPECT_EQ(encode(*tokenizer, "a é"), (Ids{261, 259, 3 + 0xC3, 3 + 0xA9}));
  EXPECT_EQ(tokenizer->decode(Ids{261, 2, 262, 3 + 0xC3}), " a</s>\xC3");
  EXPECT_EQ(tokenizer->bos(), 1);
  EXPECT_EQ(tokenizer->eod(), 2);
  EXPECT_EQ(tokenizer->vocab_size(), 262);
}

TEST_F(BpeFiles, SpecialTokensInTextAreFoundOnlyByTheLlamaTokenizer) {
  const Path model = folder.write("pieces", sentencepiece_model({"▁", "a", "▁a"}));
  const auto llama = make_tokenizer({.kind = TokenizerKind::llama_sentencepiece, .model = model});
  EXPECT_EQ(encode(*llama, "<s>a</s> a<s> "), (Ids{1, 261, 2, 261, 1, 259}));
  const auto megatron = make_tokenizer({.kind = TokenizerKind::sentencepiece, .model = model});
  EXPECT_EQ(encode(*megatron, "a<s>"), (Ids{261, 3 + '<', 3 + 's', 3 + '>'}));
}

TEST_F(BpeFiles, AFileThatIsNoSentencePieceModelIsNamed) {
  const TokenizerSpec spec{.kind = TokenizerKind::sentencepiece,
                           .model = folder.write("tokenizer.model", vocab)};
  EXPECT_TRUE(
      mentions(error_of([&] { make_tokenizer(spec); }), {"tokenizer.model", "not a whole"}));
}

}  // namespace
}  // namespace bevatron::test
