// Rows that are stretches of a file's text: JSON records, and the documents of plain text.

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/numbers.h"
#include "data/rows/json_string.h"
#include "data/rows/row_file.h"

namespace bevatron {
namespace {

constexpr std::string_view kBlanks = " \t\r\n";

struct Stretch {
  size_t begin;
  size_t end;
  int64_t line;
};

class TextChunk final : public RowChunk {
 public:
  TextChunk(RowPlace first, RowForm form, std::string text, std::vector<Stretch> rows)
      : first_(std::move(first)), form_(form), text_(std::move(text)), rows_(std::move(rows)) {
    padded_json(text_);
  }

  RowForm form() const override { return form_; }
  int64_t size() const override { return std::ssize(rows_); }
  RowPlace place(int64_t row) const override {
    return {first_.file, first_.row + row, rows_[row].line};
  }

  std::string_view json(int64_t row) override {
    if (form_ == RowForm::json) return text_of(row);
    json_ = R"({"text":)";
    append_json_string(text_of(row), json_);
    return padded_json(json_ += '}');
  }

  bool add_strings(int64_t row, std::string_view /*key*/,
                   std::vector<std::string_view>& strings) const override {
    if (form_ == RowForm::text) strings.push_back(text_of(row));
    return form_ == RowForm::text;
  }

 private:
  std::string_view text_of(int64_t row) const {
    return std::string_view(text_).substr(rows_[row].begin, rows_[row].end - rows_[row].begin);
  }

  RowPlace first_;
  RowForm form_;
  std::string text_;
  std::vector<Stretch> rows_;
  std::string json_;
};

class TextRows final : public RowFile {
 public:
  TextRows(std::unique_ptr<ByteStream> bytes, TextLayout layout, TextUnit unit)
      : stream_(std::move(bytes), LineEnds::lf),
        layout_(layout),
        unit_(layout == TextLayout::plain ? unit : TextUnit::line) {}

  std::string description() const override {
    constexpr std::array kUnits{"paragraph", "line", "file"};
    if (layout_ != TextLayout::plain) return "JSON records";
    return fmt::format("plain text, a document per {}", kUnits[static_cast<size_t>(unit_)]);
  }
  double share_read() const override { return stream_.bytes().share_read(); }
  std::unique_ptr<RowChunk> next() override;

 private:
  const std::string& name() const { return stream_.bytes().name(); }
  void scan_block();
  void scan_lines();
  void scan_values();
  /// False if the text read so far ends first.
  bool skip_to_closing_quote();
  void scan_between_values(char letter);
  void open_record(size_t begin) { open_ = {begin, begin, line_}; }
  void close_record(size_t end);
  void finish();

  TextStream stream_;
  TextLayout layout_;
  TextUnit unit_;
  bool has_more_ = true;
  std::exception_ptr fault_;  ///< It waits until the records before it have been handed out.

  std::string text_;  ///< What has been read and not yet handed out; places count from its start.
  size_t scanned_ = 0;
  int64_t line_ = 1;
  int64_t row_ = 1;
  std::vector<Stretch> records_;
  std::optional<Stretch> open_;
  size_t line_start_ = 0;
  // For json_values.
  int64_t depth_ = 0;
  bool in_array_ = false;
  bool in_string_ = false;
};

std::unique_ptr<RowChunk> TextRows::next() {
  try {
    while (records_.empty() && has_more_ && !fault_) scan_block();
  } catch (const Error&) {
    fault_ = std::current_exception();
  }
  if (records_.empty() && fault_) std::rethrow_exception(fault_);
  if (records_.empty()) return nullptr;

  const size_t used = open_ ? open_->begin : line_start_;
  std::string rest = text_.substr(used);
  scanned_ -= used;
  line_start_ -= std::min(line_start_, used);
  if (open_) open_->begin = 0;
  RowPlace first{stream_.bytes().path(), std::exchange(row_, row_ + std::ssize(records_))};
  return std::make_unique<TextChunk>(
      std::move(first), layout_ == TextLayout::plain ? RowForm::text : RowForm::json,
      std::exchange(text_, std::move(rest)), std::exchange(records_, {}));
}

void TextRows::scan_block() {
  has_more_ = stream_.read(text_);
  if (!has_more_ && !text_.ends_with('\n')) text_ += '\n';
  layout_ == TextLayout::json_values ? scan_values() : scan_lines();
  if (!has_more_) finish();
  if (text_.size() > kMaxRowBytes) {
    fail("{}, line {}: a document is longer than {}; {}", name(), open_ ? open_->line : line_,
         format_bytes(kMaxRowBytes),
         layout_ == TextLayout::plain
             ? "put blank lines between documents, or give --document-per line"
             : "cut it into several records");
  }
}

void TextRows::close_record(size_t end) {
  records_.push_back({open_->begin, end, open_->line});
  open_.reset();
}

void TextRows::scan_lines() {
  const std::string_view text = text_;
  for (size_t end = text.find('\n', scanned_); end != text.npos; end = text.find('\n', end + 1)) {
    const std::string_view line = text.substr(line_start_, end - line_start_);
    const bool is_blank = line.find_first_not_of(kBlanks) == line.npos;
    if (!is_blank && !open_) open_record(line_start_);
    if (open_ && unit_ == TextUnit::line) close_record(end);
    if (open_ && unit_ == TextUnit::paragraph && is_blank) close_record(line_start_ - 1);
    line_start_ = end + 1;
    ++line_;
  }
  scanned_ = text.size();
}

// Only brackets and strings are followed here; the parser checks each record in full.
void TextRows::scan_values() {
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

bool TextRows::skip_to_closing_quote() {
  const size_t end = std::min(find_closing_quote(text_, scanned_), text_.size());
  line_ += std::count(text_.data() + scanned_, text_.data() + end, '\n');
  scanned_ = end;
  return end < text_.size();
}

void TextRows::scan_between_values(char letter) {
  if (letter == '{') {
    open_record(scanned_);
    depth_ = 1;
  } else if (letter == (in_array_ ? ']' : '[')) {
    in_array_ = !in_array_;
  } else if (kBlanks.find(letter) == kBlanks.npos && (letter != ',' || !in_array_)) {
    const std::string_view rest = std::string_view(text_).substr(scanned_);
    fail("{}, line {}: found {} where a record, a JSON object in braces, should begin", name(),
         line_, excerpt(rest.substr(0, rest.find('\n'))));
  }
}

void TextRows::finish() {
  if (open_ && layout_ == TextLayout::plain) close_record(text_.size() - 1);
  if (open_ || in_array_) {
    fail("{}, line {}: the {} is never closed; is the file cut short?", name(),
         open_ ? open_->line : line_ - 1, open_ ? "record" : "array");
  }
}

}  // namespace

std::unique_ptr<RowFile> open_text_rows(std::unique_ptr<ByteStream> bytes, TextLayout layout,
                                        TextUnit unit) {
  return std::make_unique<TextRows>(std::move(bytes), layout, unit);
}

}  // namespace bevatron
