#include "data/corpus/chunk_encoder.h"

#include <simdjson.h>

#include <optional>

#include "base/error.h"
#include "base/text.h"
#include "data/corpus/json_faults.h"

namespace bevatron {
namespace {

namespace dom = simdjson::dom;

/// Python writes NaN, Infinity and integers of any size, which simdjson refuses. They are never
/// the text, so this makes zeros of them.
std::string without_python_numbers(std::string_view record) {
  std::string result;
  while (!record.empty()) {
    const size_t size = first_lexeme_size(record);
    const std::string_view word = record.substr(0, size);
    const std::string_view magnitude = word.substr(word[0] == '-' ? 1 : 0);
    const bool is_huge = size > 18 && magnitude.find_first_not_of("0123456789") == word.npos;
    result += word == "NaN" || magnitude == "Infinity" || is_huge ? "0" : word;
    record.remove_prefix(size);
  }
  return result;
}

/// The last value of `key`, as in Python.
dom::element value_of(dom::object record, std::string_view key) {
  std::optional<dom::element> value;
  for (const auto field : record) {
    if (field.key == key) value = field.value;
  }
  if (value) return *value;
  std::string keys;
  for (const auto field : record) {
    if (keys.size() < 200) keys += (keys.empty() ? "" : ", ") + excerpt(field.key);
  }
  fail("the record has no key '{}' (it has {}); name the key of the text with --json-keys", key,
       keys.empty() ? "none" : keys);
}

class ChunkEncoder {
 public:
  ChunkEncoder(const PreprocessConfig& config, const Tokenizer& tokenizer)
      : config_(config),
        tokenizer_(tokenizer),
        framing_(config.frames_texts ? tokenizer.framing() : Framing()),
        results_(config.json_keys.size()) {}

  void add_paragraph(std::string_view text) {
    add_sequence(text, results_[0].documents);
    end_document(results_[0]);
  }

  /// `text` must be followed by simdjson's padding.
  void add_json(std::string_view text) {
    const dom::object record = parse(text);
    for (size_t k = 0; k < results_.size(); ++k) {
      const std::string& key = config_.json_keys[k];
      const dom::element value = value_of(record, key);
      const auto add_string = [&](dom::element element) {
        if (!element.is_string()) {
          fail("the value of '{}' is neither a string nor a list of strings", key);
        }
        add_sequence(element.get_string().value_unsafe(), results_[k].documents);
      };
      if (dom::array sentences; value.get(sentences) == simdjson::SUCCESS) {
        for (const dom::element sentence : sentences) add_string(sentence);
      } else if (!value.is_null()) {
        add_string(value);
      }
      end_document(results_[k]);
    }
  }

  std::vector<EncodedChunk> take() { return std::move(results_); }

 private:
  dom::object parse(std::string_view text) {
    dom::element root;
    auto error = parser_.parse(text.data(), text.size(), false).get(root);
    if (error != simdjson::SUCCESS) error = parser_.parse(without_python_numbers(text)).get(root);
    if (error != simdjson::SUCCESS) fail_parsing(text, error);
    if (!root.is_object()) fail(R"({} is not a record such as {{"text": "..."}})", excerpt(text));
    return root.get_object().value_unsafe();
  }

  void add_sequence(std::string_view text, TokenizedDocuments& documents) const {
    std::vector<int32_t>& ids = documents.ids;
    const size_t before = ids.size();
    ids.insert(ids.end(), framing_.before.begin(), framing_.before.end());
    tokenizer_.encode(text, ids);
    if (ids.size() == before + framing_.before.size()) return ids.resize(before);
    ids.insert(ids.end(), framing_.after.begin(), framing_.after.end());
    const size_t length = ids.size() - before;
    if (length >= INT32_MAX) fail("a document has more than 2^31 tokens; cut it into several");
    documents.sequence_lengths.push_back(static_cast<int32_t>(length));
  }

  void end_document(EncodedChunk& result) const {
    auto& [ids, lengths, ends] = result.documents;
    if (std::ssize(lengths) == (ends.empty() ? 0 : ends.back())) {
      ++result.skipped_empty;
      return;
    }
    if (config_.append_eod) {
      ids.push_back(tokenizer_.eod());
      ++lengths.back();
    }
    ends.push_back(std::ssize(lengths));
  }

  const PreprocessConfig& config_;
  const Tokenizer& tokenizer_;
  Framing framing_;
  dom::parser parser_;
  std::vector<EncodedChunk> results_;
};

}  // namespace

std::vector<EncodedChunk> encode_chunk(CorpusChunk chunk, const PreprocessConfig& config,
                                       const Tokenizer& tokenizer) {
  chunk.text.append(simdjson::SIMDJSON_PADDING, ' ');
  ChunkEncoder encoder(config, tokenizer);
  for (const auto& [begin, end, line] : chunk.records) {
    const std::string_view text = std::string_view(chunk.text).substr(begin, end - begin);
    try {
      chunk.format == CorpusFormat::plain_text ? encoder.add_paragraph(text)
                                               : encoder.add_json(text);
    } catch (const Error& error) {
      fail("{}, line {}: {}", chunk.file.string(), line, error.what());
    }
  }
  return encoder.take();
}

}  // namespace bevatron
