#include "checkpoint/hugging_face/tokenizer_writer.h"

#include <sstream>

#include "base/text.h"
#include "checkpoint/hugging_face/chat_writer.h"
#include "checkpoint/hugging_face/sentencepiece_facts.h"
#include "checkpoint/tokenizer_copy.h"

namespace bevatron::hugging_face {
namespace {

constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr const char* kEndOfText = "<|endoftext|>";

/// GPT-2's vocabulary spells each byte as a printable character. With no merges, that is a
/// tokenizer of bytes.
std::string byte_vocabulary() {
  JsonText::Members vocabulary;
  int next_stand_in = 0x100;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const int letter = printable ? byte : next_stand_in++;
    const std::string utf8 = letter < 0x80 ? std::string{static_cast<char>(letter)}
                                           : std::string{static_cast<char>(0xC0 | letter >> 6),
                                                         static_cast<char>(0x80 | (letter & 0x3F))};
    vocabulary.emplace_back(utf8, byte);
  }
  vocabulary.emplace_back(kEndOfText, 256);
  return JsonText::object(vocabulary).text();
}

std::string config_text(const JsonText::Members& members) {
  return JsonText::object(members, JsonText::Spacing::lines).text() + '\n';
}

/// GPT-2's two files as one tokenizer.json, without which some model types load no tokenizer.
std::string byte_level_json(const std::string& vocabulary, const std::string& merge_lines,
                            int32_t end_of_text) {
  JsonText::Members ids;
  for (const auto& [token, id] : JsonField::parse(vocabulary, "the vocabulary").members()) {
    ids.emplace_back(token, id.as<int64_t>());
  }
  std::vector<JsonText> merges;
  std::istringstream lines(merge_lines);
  for (std::string line; std::getline(lines, line);) {
    if (!line.empty() && !line.starts_with("#version")) merges.emplace_back(line);
  }
  const JsonText bytes = JsonText::object(
      {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}});
  const JsonText end = JsonText::object({{"id", end_of_text},
                                         {"content", kEndOfText},
                                         {"special", true},
                                         {"single_word", false},
                                         {"lstrip", false},
                                         {"rstrip", false},
                                         {"normalized", false}});
  const JsonText model = JsonText::object(
      {{"type", "BPE"}, {"vocab", JsonText::object(ids)}, {"merges", JsonText::array(merges)}});
  return config_text({{"version", "1.0"},
                      {"added_tokens", JsonText::array({end})},
                      {"normalizer", {}},
                      {"pre_tokenizer", bytes},
                      {"post_processor", bytes},
                      {"decoder", bytes},
                      {"model", model}});
}

std::map<std::string, std::string> byte_level_files(const std::string& vocabulary,
                                                    const std::string& merges,
                                                    int32_t end_of_text) {
  return {{"vocab.json", vocabulary},
          {"merges.txt", merges},
          {"tokenizer.json", byte_level_json(vocabulary, merges, end_of_text)},
          {kTokenizerConfig, config_text({{"tokenizer_class", "GPT2Tokenizer"},
                                          {"bos_token", kEndOfText},
                                          {"eos_token", kEndOfText},
                                          {"unk_token", kEndOfText},
                                          {"clean_up_tokenization_spaces", false}})}};
}

std::string sentencepiece_config(const TokenizerSpec& spec, const Tokenizer& tokenizer) {
  const SentencePieceFacts model = read_sentencepiece_facts(spec.model);
  // LlamaTokenizer assumes LLaMA's kind of model. The generic class reads any, from version 5 on.
  const bool like_llama = model.is_bpe && !model.normalizes;
  const auto bos = tokenizer.bos();
  return config_text(
      {{"tokenizer_class", like_llama ? "LlamaTokenizer" : "PreTrainedTokenizerFast"},
       {"bos_token", bos ? JsonText(model.pieces.at(*bos)) : JsonText()},
       {"eos_token", model.pieces.at(tokenizer.eod())},
       {"add_bos_token", bos.has_value()},
       {"legacy", spec.kind == TokenizerKind::llama_sentencepiece},
       {"clean_up_tokenization_spaces", false}});
}

}  // namespace

SpecialIds write_tokenizer(const TokenizerSpec& spec,
                           const std::optional<ChatTemplate>& chat_template, const Path& folder,
                           const Log& log) {
  const std::unique_ptr<Tokenizer> tokenizer = make_tokenizer(spec);
  TokenizerCopy copy = TokenizerCopy::of(spec);
  switch (spec.kind) {
    case TokenizerKind::null:
      log.warn("transformers has nothing like NullTokenizer, so the result has no tokenizer");
      break;
    case TokenizerKind::byte:
      copy.files = byte_level_files(byte_vocabulary(), "#version: 0.2\n", tokenizer->eod());
      break;
    case TokenizerKind::gpt2_bpe:
      copy.files = byte_level_files(read_text_file(spec.vocab_file, kMaxTokenizerFileBytes),
                                    read_text_file(spec.merge_file, kMaxTokenizerFileBytes),
                                    tokenizer->eod());
      break;
    case TokenizerKind::sentencepiece:
    case TokenizerKind::llama_sentencepiece:
      copy.files[kTokenizerConfig] = sentencepiece_config(spec, *tokenizer);
      break;
    case TokenizerKind::hugging_face: copy.files.erase(std::string(kConfigName)); break;
  }
  const int32_t eod = tokenizer->eod();
  if (chat_template && spec.kind != TokenizerKind::null) {
    add_chat_template(copy, *tokenizer, *chat_template,
                      spec.kind == TokenizerKind::byte ? kEndOfText : tokenizer->decode({&eod, 1}));
  }
  copy.write_to(folder);
  return {tokenizer->bos(), eod};
}

}  // namespace bevatron::hugging_face
