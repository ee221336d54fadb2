#include "data/corpus/chunk_encoder.h"

#include <simdjson.h>

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/numbers.h"
#include "base/text.h"
#include "data/rows/inputs.h"
#include "data/rows/json_faults.h"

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
dom::element value_of(dom::object record, std::string_view key, RowForm form) {
  std::optional<dom::element> value;
  for (const auto field : record) {
    if (field.key == key) value = field.value;
  }
  if (value) return *value;
  std::string keys;
  for (const auto field : record) {
    if (keys.size() < 200) keys += (keys.empty() ? "" : ", ") + excerpt(field.key);
  }
  fail("the record has no key '{}' (it has {}); name the key of the text with --json-keys{}", key,
       keys.empty() ? "none" : keys,
       form == RowForm::csv ? ", and see that the first row names the columns, with no title above"
                            : "");
}

class ChunkEncoder {
 public:
  ChunkEncoder(const CorpusConfig& config, const Tokenizer& tokenizer)
      : config_(config),
        tokenizer_(tokenizer),
        framing_(config.frames_texts ? tokenizer.framing() : Framing()),
        results_(config.json_keys.size()) {}

  void add(RowChunk& chunk, int64_t row) {
    std::optional<dom::object> record;
    for (size_t k = 0; k < results_.size(); ++k) {
      const std::string& key = config_.json_keys[k];
      strings_.clear();
      if (!chunk.add_strings(row, key, strings_)) {
        if (!record) record = parse(chunk.json(row));
        add_strings(value_of(*record, key, chunk.form()), key);
      }
      for (const std::string_view text : strings_) add_sequence(text, results_[k].documents);
      end_document(results_[k]);
    }
  }

  std::vector<EncodedChunk> take() { return std::move(results_); }

 private:
  void add_strings(dom::element value, std::string_view key) {
    const auto add_string = [&](dom::element element) {
      if (!element.is_string()) {
        fail("the value of '{}' is neither a string nor a list of strings", key);
      }
      strings_.push_back(element.get_string().value_unsafe());
    };
    if (dom::array sentences; value.get(sentences) == simdjson::SUCCESS) {
      for (const dom::element sentence : sentences) add_string(sentence);
    } else if (!value.is_null()) {
      add_string(value);
    }
  }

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

  const CorpusConfig& config_;
  const Tokenizer& tokenizer_;
  Framing framing_;
  dom::parser parser_;
  std::vector<std::string_view> strings_;
  std::vector<EncodedChunk> results_;
};

std::vector<EncodedChunk> encode_chunk(RowChunk& chunk, const CorpusConfig& config,
                                       const Tokenizer& tokenizer) {
  if (chunk.form() == RowForm::text && config.json_keys.size() > 1) {
    fail("{} is plain text, so it has no keys; give --json-keys one name at most",
         input_name(chunk.place(0).file));
  }
  ChunkEncoder encoder(config, tokenizer);
  chunk.for_each([&](int64_t row) { encoder.add(chunk, row); });
  return encoder.take();
}

/// Describes a paragraph so long that its lines may be meant as documents; empty if there is none.
std::string huge_paragraph_in(const RowChunk& chunk) {
  std::vector<std::string_view> texts;
  for (int64_t row = 0; row < chunk.size(); ++row) {
    chunk.add_strings(row, "", texts);
    const std::string_view text = texts.back();
    const int64_t lines = std::ranges::count(text, '\n') + 1;
    if (lines < 200 && (lines < 10 || text.size() < 32 << 10)) continue;
    return fmt::format("{}: one document has {} lines and {}", chunk.place(row).text(),
                       format_count(lines), format_bytes(static_cast<double>(text.size())));
  }
  return "";
}

}  // namespace

void encode_corpus(const std::vector<Path>& files, const CorpusConfig& config,
                   const Tokenizer& tokenizer, const Log& log,
                   const std::function<void(const std::vector<EncodedChunk>&)>& take) {
  int64_t documents = 0;
  int64_t tokens = 0;
  bool has_warned = false;
  const RowOptions options{.threads = config.workers,
                           .columns = config.json_keys,
                           .text_unit = config.text_unit.value_or(TextUnit::paragraph),
                           .progress = [&] {
                             return fmt::format("{} documents, {} tokens", format_count(documents),
                                                format_count(tokens));
                           }};
  read_rows(files, options, log, [&](RowChunk& chunk) -> InOrder {
    const bool is_guess = chunk.form() == RowForm::text && !config.text_unit;
    return [&, doubt = is_guess ? huge_paragraph_in(chunk) : "",
            encoded = encode_chunk(chunk, config, tokenizer)] {
      if (!doubt.empty() && !std::exchange(has_warned, true)) {
        log.warn(
            "{}, since no blank line divides it; if each line is a document, give --document-per "
            "line",
            doubt);
      }
      documents += std::ssize(encoded[0].documents.document_ends);
      tokens += std::ssize(encoded[0].documents.ids);
      take(encoded);
    };
  });
}

}  // namespace bevatron
