#include "retrieval/embed/wordpiece.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"
#include "checkpoint/json_fields.h"

namespace bevatron::retrieval {
namespace {

constexpr int64_t kMaxVocabularyBytes = int64_t{64} << 20;
constexpr int64_t kMaxId = 1 << 28;
constexpr int64_t kMaxWordLetters = 100;
constexpr std::array<std::string_view, 5> kSpecialTokens{"[UNK]", "[CLS]", "[SEP]", "[PAD]",
                                                         "[MASK]"};

bool starts_letter(char byte) { return (byte & 0xC0) != 0x80; }

/// The place of the first special token in `text` and its length, or the text's end and 0.
std::pair<size_t, size_t> find_special_token(std::string_view text) {
  for (size_t at = text.find('['); at != text.npos; at = text.find('[', at + 1)) {
    for (const std::string_view token : kSpecialTokens) {
      if (text.substr(at).starts_with(token)) return {at, token.size()};
    }
  }
  return {text.size(), 0};
}

}  // namespace

WordPiece::WordPiece(const Path& folder) {
  if (std::filesystem::exists(folder / "tokenizer.json")) {
    read_description(folder / "tokenizer.json");
  } else if (std::filesystem::exists(folder / "vocab.txt")) {
    read_list(folder / "vocab.txt");
  } else {
    fail("{} has no tokenizer.json or vocab.txt; download the model's tokenizer too",
         folder.string());
  }
  if (const Path file = folder / "tokenizer_config.json"; std::filesystem::exists(file)) {
    read_options(file);
  }
  for (const char* token : {"[UNK]", "[CLS]", "[SEP]"}) {
    if (!ids_.contains(token)) fail("the vocabulary in {} lacks {}", folder.string(), token);
  }
}

void WordPiece::read_description(const Path& file) {
  const JsonField root = JsonField::read(file, kMaxVocabularyBytes);
  const JsonField model = root["model"];
  // Early files have no type, but only WordPiece has this limit.
  if (!model.has("max_input_chars_per_word")) {
    fail("{} describes a {} tokenizer; choose an encoder that uses WordPiece", file.string(),
         model.get<std::string>("type", "different"));
  }
  for (const auto& [piece, id] : model["vocab"].members()) add(piece, id.integer_in(0, kMaxId));
  if (const auto normalizer = root.find("normalizer")) {
    rules_.lower_case = normalizer->get("lowercase", true);
    rules_.strip_accents = normalizer->get("strip_accents", rules_.lower_case);
    rules_.split_ideographs = normalizer->get("handle_chinese_chars", true);
  }
}

void WordPiece::read_list(const Path& file) {
  const std::string text = read_text_file(file, kMaxVocabularyBytes);
  int64_t id = 0;
  for (size_t at = 0; at < text.size(); ++id) {
    const size_t end = std::min(text.find('\n', at), text.size());
    add(text.substr(at, end - at), id);
    at = end + 1;
  }
}

void WordPiece::read_options(const Path& file) {
  const JsonField options = JsonField::read(file);
  if (const auto lower_case = options.find("do_lower_case")) {
    rules_.lower_case = rules_.strip_accents = lower_case->as<bool>();
  }
  rules_.strip_accents = options.get("strip_accents", rules_.strip_accents);
  rules_.split_ideographs = options.get("tokenize_chinese_chars", rules_.split_ideographs);
}

void WordPiece::add(std::string piece, int64_t id) {
  ids_[std::move(piece)] = static_cast<int32_t>(id);
  id_limit_ = std::max(id_limit_, id + 1);
}

/// The longest piece at each place; a word with any unknown part is unknown as a whole.
void WordPiece::encode_word(std::string_view word, std::vector<int32_t>& ids) const {
  const size_t before = ids.size();
  bool known = std::ranges::count_if(word, starts_letter) <= kMaxWordLetters;
  while (known && !word.empty()) {
    const std::string_view mark = ids.size() > before ? "##" : "";
    std::string piece = std::string(mark).append(word);
    auto found = ids_.end();
    while (piece.size() > mark.size() && (found = ids_.find(piece)) == ids_.end()) piece.pop_back();
    known = found != ids_.end();
    if (known) ids.push_back(found->second);
    word.remove_prefix(piece.size() - mark.size());
  }
  if (known) return;
  ids.resize(before);
  ids.push_back(ids_.at("[UNK]"));
}

std::vector<int32_t> WordPiece::encode(std::string_view text, int64_t max_length) const {
  std::vector<int32_t> ids{ids_.at("[CLS]")};
  while (!text.empty()) {
    const auto [at, length] = find_special_token(text);
    for (const std::string& word : words_of(text.substr(0, at), rules_)) encode_word(word, ids);
    encode_word(text.substr(at, length), ids);
    text.remove_prefix(at + length);
  }
  ids.resize(std::min(std::ssize(ids), max_length - 1));
  ids.push_back(ids_.at("[SEP]"));
  return ids;
}

}  // namespace bevatron::retrieval
