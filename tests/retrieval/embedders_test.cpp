#include <gtest/gtest.h>

#include <numeric>

#include "retrieval/embed/bert_folder.h"
#include "retrieval/embed/lexical_embedder.h"
#include "retrieval/embed/wordpiece.h"
#include "support/files.h"
#include "support/messages.h"

// tests/oracles/test_retrieval.py compares whole encoders with transformers.

namespace bevatron::retrieval {
namespace {

using test::error_of;
using test::mentions;
using Ids = std::vector<int32_t>;
using Words = std::vector<std::string>;

TEST(Words, SplitAtSpacesPunctuationAndIdeographs) {
  EXPECT_EQ(words_of("  Don't\tSTOP—Café\u00a0中文x $5"),
            (Words{"don", "'", "t", "stop", "—", "cafe", "中", "文", "x", "$", "5"}));
  EXPECT_EQ(words_of("Café 中文", {false, false, false}), (Words{"Café", "中文"}));
}

TEST(Words, DropControlCharactersAndBrokenBytes) {
  EXPECT_EQ(words_of("a\x01\u200b\ufffd\xff"
                     "b \xe4\xb8"),
            (Words{"ab"}));
  EXPECT_EQ(words_of(" \n\x02"), Words{});
}

TEST(WordPiece, TakesTheLongestPiecesOrGivesUpOnTheWord) {
  const test::TempFolder folder;
  folder.write("vocab.txt",
               "\xEF\xBB\xBF[UNK]\r\n[CLS]\r\n[SEP]\r\nun\r\nunder\r\n##der\r\n##do\r\n##g");
  const WordPiece pieces(folder.path());
  EXPECT_EQ(pieces.encode("Underdog undo undone", 99), (Ids{1, 4, 6, 7, 3, 6, 0, 2}));
  EXPECT_EQ(pieces.encode("un[SEP]un", 99), (Ids{1, 3, 2, 3, 2}));
  EXPECT_EQ(pieces.encode("underdog", 4), (Ids{1, 4, 6, 2}));
  EXPECT_EQ(pieces.encode("un" + std::string(99, 'g'), 200), (Ids{1, 0, 2}));

  folder.write("tokenizer_config.json", R"({"do_lower_case": false})");
  EXPECT_EQ(WordPiece(folder.path()).encode("Un un", 99), (Ids{1, 0, 3, 2}));
}

TEST(BertFolder, NamesWhatItCannotRun) {
  const test::TempFolder folder;
  const auto problem = [&] { return error_of([&] { BertFolder(folder.path(), {}); }); };
  EXPECT_TRUE(mentions(problem(), {"--retro-embedder", "config.json", "lexical"}));
  folder.write("config.json", R"({"model_type": "mpnet"})");
  EXPECT_TRUE(mentions(problem(), {"mpnet", "bert or distilbert"}));
  folder.write("config.json", R"({"model_type": "distilbert", "n_layers": 1, "dim": 8, "n_heads": 2,
      "hidden_dim": 8, "vocab_size": 9, "max_position_embeddings": 9})");
  EXPECT_TRUE(mentions(problem(), {"model.safetensors"}));
  folder.write("modules.json", R"([{"type": "sentence_transformers.models.Dense", "path": "2"}])");
  EXPECT_TRUE(mentions(problem(), {"Dense", "--retro-bert-pooling"}));
  folder.write("tokenizer.json", R"({"model": {"type": "Unigram"}})");
  EXPECT_TRUE(mentions(error_of([&] { WordPiece(folder.path()); }), {"Unigram", "WordPiece"}));
}

TEST(LexicalEmbedder, WeighsOneRareWordAboveSeveralCommonOnes) {
  TermCounts counts;
  for (int text = 0; text < 500; ++text) counts.add(fmt::format("it is one of the {}", text));
  counts.add("a quokka");
  LexicalEmbedder embedder(256, counts.weights());
  const Tensor vectors =
      embedder.embed(Words{"it is one of the quokka", "QUOKKA", "it is one of the", " "});
  const auto dot = [&](int a, int b) {
    return std::inner_product(vectors.data<float>(a), vectors.data<float>(a + 1),
                              vectors.data<float>(b), 0.0);
  };
  EXPECT_NEAR(dot(0, 0), 1, 1e-6);
  EXPECT_GT(dot(0, 1), dot(0, 2) + 0.3);
  EXPECT_EQ(dot(3, 3), 0);
}

}  // namespace
}  // namespace bevatron::retrieval
