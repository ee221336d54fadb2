#include "data/corpus/corpus_reader.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/numbers.h"
#include "base/text.h"

namespace bevatron {
namespace {

constexpr size_t kMaxRecordBytes = size_t{1} << 30;
constexpr std::string_view kBlanks = " \t\r\n";

std::string_view without_leading_blanks(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kBlanks), text.size()));
}

bool has_json_name(Path path) {
  for (const char* compressed : {".gz", ".zst", ".zstd", ".xz", ".bz2"}) {
    if (path.extension() == compressed) path.replace_extension();
  }
  const Path extension = path.extension();
  return extension == ".json" || extension == ".jsonl" || extension == ".ndjson";
}

bool starts_with_object(std::string_view text) {
  return text.starts_with('{') && without_leading_blanks(text.substr(1)).starts_with('"');
}

/// The content decides. A JSON name only keeps a broken first record from passing as plain text.
CorpusFormat detect_format(std::string_view text, const Path& path) {
  text = without_leading_blanks(text);
  if (starts_with_object(text)) {
    const bool spans_lines = text.find('\n') < text.find('"');
    return spans_lines ? CorpusFormat::json_values : CorpusFormat::json_lines;
  }
  if (text.starts_with('[') &&
      (starts_with_object(without_leading_blanks(text.substr(1))) || has_json_name(path))) {
    return CorpusFormat::json_values;
  }
  return has_json_name(path) ? CorpusFormat::json_lines : CorpusFormat::plain_text;
}

}  // namespace

CorpusReader::CorpusReader(const Path& path) : path_(path), stream_(path) {
  read_block();
  format_ = detect_format(text_, path);
}

void CorpusReader::read_block() {
  has_more_ = stream_.read(text_);
  if (!has_more_) text_ += '\n';
}

std::optional<CorpusChunk> CorpusReader::next() {
  while (records_.empty() && (scanned_ < text_.size() || has_more_)) {
    if (scanned_ == text_.size()) read_block();
    format_ == CorpusFormat::json_values ? scan_values() : scan_lines();
    if (!has_more_) finish();
    if (text_.size() > kMaxRecordBytes) {
      fail("{}, line {}: a document is longer than {}; {}", path_.string(),
           open_ ? open_->line : line_, format_bytes(kMaxRecordBytes),
           format_ == CorpusFormat::plain_text ? "put blank lines between documents"
                                               : "cut it into several records");
    }
  }
  if (records_.empty()) return std::nullopt;

  const size_t used = open_ ? open_->begin : line_start_;
  std::string rest = text_.substr(used);
  scanned_ -= used;
  line_start_ -= std::min(line_start_, used);
  if (open_) open_->begin = 0;
  return CorpusChunk{path_, format_, std::exchange(text_, std::move(rest)),
                     std::exchange(records_, {})};
}

void CorpusReader::open_record(size_t begin) { open_ = {begin, begin, line_}; }

void CorpusReader::close_record(size_t end) {
  records_.push_back({open_->begin, end, open_->line});
  open_.reset();
}

void CorpusReader::scan_lines() {
  const std::string_view text = text_;
  for (size_t end = text.find('\n', scanned_); end != text.npos; end = text.find('\n', end + 1)) {
    const bool is_blank =
        without_leading_blanks(text.substr(line_start_, end - line_start_)).empty();
    if (!is_blank && !open_) open_record(line_start_);
    if (open_ && format_ == CorpusFormat::json_lines) close_record(end);
    if (open_ && is_blank) close_record(line_start_ - 1);
    line_start_ = end + 1;
    ++line_;
  }
  scanned_ = text.size();
}

// Only brackets and strings are followed here; the parser checks each record in full.
void CorpusReader::scan_values() {
  for (; scanned_ < text_.size(); ++scanned_) {
    if (in_string_ && !skip_to_closing_quote()) break;
    const char letter = text_[scanned_];
    if (!open_) {
      scan_between_values(letter);
    } else if (letter == '"') {
      in_string_ = !in_string_;
    } else if (letter == '{') {
      ++depth_;
    } else if (letter == '}' && --depth_ == 0) {
      close_record(scanned_ + 1);
    }
    line_ += letter == '\n' ? 1 : 0;
  }
  line_start_ = scanned_;
}

bool CorpusReader::skip_to_closing_quote() {
  const size_t end = std::min(find_closing_quote(text_, scanned_), text_.size());
  line_ += std::count(text_.data() + scanned_, text_.data() + end, '\n');
  scanned_ = end;
  return end < text_.size();
}

void CorpusReader::scan_between_values(char letter) {
  if (letter == '{') {
    open_record(scanned_);
    depth_ = 1;
  } else if (letter == (in_array_ ? ']' : '[')) {
    in_array_ = !in_array_;
  } else if (kBlanks.find(letter) == kBlanks.npos && (letter != ',' || !in_array_)) {
    const std::string_view rest = std::string_view(text_).substr(scanned_);
    fail("{}, line {}: found {} where a record, a JSON object in braces, should begin",
         path_.string(), line_, excerpt(rest.substr(0, rest.find('\n'))));
  }
}

void CorpusReader::finish() {
  if (open_ && format_ == CorpusFormat::plain_text) close_record(text_.size() - 1);
  if (open_ || in_array_) {
    fail("{}, line {}: the {} is never closed; is the file cut short?", path_.string(),
         open_ ? open_->line : line_ - 1, open_ ? "record" : "array");
  }
}

}  // namespace bevatron
