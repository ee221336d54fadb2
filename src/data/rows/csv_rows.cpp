// Rows of CSV and TSV files. Arrow cuts each row into cells. It passes over quotes that are out of
// place and does not count lines, so both are done here.

#include <algorithm>
#include <cctype>
#include <set>

#include "base/error.h"
#include "base/numbers.h"
#include "data/rows/arrow_plugin.h"
#include "data/rows/file_names.h"
#include "data/rows/json_string.h"
#include "data/rows/row_file.h"

namespace bevatron {
namespace {

constexpr std::string_view kDelimiters = ",\t;|";
constexpr size_t kCsvChunkBytes = 1 << 18;
constexpr std::string_view kUnnamed = "Unnamed: ";  // As pandas calls such a column.

using CsvCells = std::vector<CsvCell>;

std::string_view trimmed(std::string_view text, std::string_view marks) {
  text.remove_prefix(std::min(text.find_first_not_of(marks), text.size()));
  return text.substr(0, text.find_last_not_of(marks) + 1);
}

/// At every delimiter, whatever the quotes.
CsvCells split_line(std::string_view line, char delimiter) {
  CsvCells cells(1);
  for (const char letter : trimmed(line, "\r\n")) {
    if (letter == delimiter) {
      cells.emplace_back();
    } else {
      cells.back().text += letter;
    }
  }
  return cells;
}

/// Whether `row` is how RFC 4180 writes these cells.
bool spells_cells(std::string_view row, const CsvCells& cells, char delimiter) {
  const auto take = [&](char letter) {
    const bool is_next = row.starts_with(letter);
    row.remove_prefix(is_next ? 1 : 0);
    return is_next;
  };
  for (const auto& [text, is_quoted] : cells) {
    if (!is_quoted) {
      row.remove_prefix(std::min(text.size(), row.size()));
    } else if (!take('"') ||
               !std::ranges::all_of(
                   text,
                   [&](char letter) { return take(letter) && (letter != '"' || take('"')); }) ||
               !take('"')) {
      return false;
    }
    take(delimiter);
  }
  return trimmed(row, "\r\n").empty();
}

int64_t count_filled(const CsvCells& cells) {
  return std::ranges::count_if(cells,
                               [](auto& cell) { return !trimmed(cell.text, " \t").empty(); });
}

bool is_spaced(const CsvCells& cells) {
  return cells.size() > 1 && std::all_of(cells.begin() + 1, cells.end(), [](auto& cell) {
           return !cell.is_quoted && cell.text.starts_with(' ');
         });
}

class CsvChunk final : public RowChunk {
 public:
  CsvChunk(RowPlace first, std::vector<std::string> names)
      : first_(std::move(first)), names_(std::move(names)) {}

  void add(const CsvCells& cells, int64_t line) {
    for (size_t k = 0; k < names_.size(); ++k) {
      if (k < cells.size()) text_ += cells[k].text;
      starts_.push_back(text_.size());
    }
    lines_.push_back(line);
  }
  bool is_full() const { return text_.size() + sizeof(size_t) * starts_.size() >= kCsvChunkBytes; }

  RowForm form() const override { return RowForm::csv; }
  int64_t size() const override { return std::ssize(lines_); }
  RowPlace place(int64_t row) const override {
    return {first_.file, first_.row + row, lines_[row]};
  }

  std::string_view json(int64_t row) override {
    json_ = "{";
    for (size_t k = 0; k < names_.size(); ++k) {
      if (cell(row, k).empty() && names_[k].starts_with(kUnnamed)) continue;
      if (json_.size() > 1) json_ += ',';
      append_json_string(names_[k], json_);
      append_json_string(cell(row, k), json_ += ':');
    }
    return padded_json(json_ += '}');
  }

  bool add_strings(int64_t row, std::string_view key,
                   std::vector<std::string_view>& strings) const override {
    auto name = std::ranges::find(names_, key);
    if (name == names_.end()) name = std::ranges::find(names_, lowered(std::string(key)), lowered);
    if (name != names_.end()) strings.push_back(cell(row, name - names_.begin()));
    return name != names_.end();
  }

 private:
  std::string_view cell(int64_t row, size_t column) const {
    const size_t at = row * names_.size() + column;
    return std::string_view(text_).substr(starts_[at], starts_[at + 1] - starts_[at]);
  }

  RowPlace first_;
  std::vector<std::string> names_;
  std::string text_;
  std::vector<size_t> starts_{0};
  std::vector<int64_t> lines_;
  std::string json_;
};

class CsvRows final : public RowFile {
 public:
  CsvRows(std::unique_ptr<ByteStream> bytes, LineEnds line_ends, const RowOptions& options)
      : arrow_(arrow_library(bytes->name(), "CSV")), stream_(std::move(bytes), line_ends) {
    choose_delimiter();
    if (!options.unnamed_columns || !name_unnamed_columns(options)) read_header();
  }

  std::string description() const override {
    if (delimiter_ == '\t') return "TSV";
    return delimiter_ == ',' ? "CSV" : fmt::format("CSV with '{}' between cells", delimiter_);
  }
  double share_read() const override { return stream_.bytes().share_read(); }

  std::unique_ptr<RowChunk> next() override {
    auto chunk = std::make_unique<CsvChunk>(RowPlace{stream_.bytes().path(), rows_ + 1}, names_);
    try {
      while (!fault_ && !chunk->is_full() && read_row()) {
        if (is_filler()) continue;
        if (is_spaced_) drop_spaces();
        check_cells();
        chunk->add(cells_, row_line_);
        ++rows_;
      }
    } catch (const Error&) {
      fault_ = std::current_exception();
    }
    if (chunk->size() > 0) return chunk;
    if (fault_) std::rethrow_exception(fault_);
    return nullptr;
  }

 private:
  [[noreturn]] void refuse(std::string_view reason) const {
    fail("{}, line {}: {}", stream_.bytes().name(), row_line_, reason);
  }

  /// The unread text up to the first line end after `bytes`, or all that is left.
  std::string_view lines_past(size_t bytes) {
    size_t end = text_.find('\n', at_ + bytes);
    while (end == text_.npos && has_more_) {
      text_.erase(0, std::exchange(at_, 0));
      if (text_.size() > kMaxRowBytes) {
        refuse(fmt::format("a row is longer than {}; is a quote never closed?",
                           format_bytes(kMaxRowBytes)));
      }
      const size_t from = std::max(bytes, text_.size());
      has_more_ = stream_.read(text_);
      if (!has_more_ && !text_.ends_with('\n')) text_ += '\n';
      end = text_.find('\n', from);
    }
    return std::string_view(text_).substr(at_, end == text_.npos ? end : end + 1 - at_);
  }

  void consume(size_t bytes) {
    line_ += std::count(text_.data() + at_, text_.data() + at_ + bytes, '\n');
    at_ += bytes;
  }

  /// The one that Excel's `sep=` names, or else the one that cuts the header into most cells.
  void choose_delimiter() {
    while (!lines_past(0).empty() && trimmed(lines_past(0), " \r\n").empty()) {
      consume(lines_past(0).size());
    }
    const std::string_view line = lines_past(0);
    if (const auto hint = trimmed(line, "\"\r\n"); hint.size() == 5 && hint.starts_with("sep=")) {
      delimiter_ = hint.back();
      return consume(line.size());
    }
    delimiter_ = data_extension(stream_.bytes().path()) == ".tsv" ? '\t' : ',';
    size_t most = 1;
    for (const char delimiter : delimiter_ + std::string(kDelimiters)) {
      arrow_.parse_csv_row(line, delimiter, cells_);
      if (cells_.size() <= most || !spells_cells(line, cells_, delimiter)) continue;
      most = cells_.size();
      delimiter_ = delimiter;
    }
  }

  /// Into cells_; false at the end of the file.
  bool read_row() {
    row_line_ = line_;
    std::string_view lines = lines_past(0);
    if (lines.empty()) return false;
    size_t size = 0;
    while ((size = arrow_.parse_csv_row(lines, delimiter_, cells_)) == 0) {
      const size_t tried = lines.size();
      lines = lines_past(2 * tried);
      if (lines.size() == tried) break;
    }
    if (size > 0 && spells_cells(lines.substr(0, size), cells_, delimiter_)) {
      consume(size);
      return true;
    }
    // Many TSV files quote nothing, and so a quote that opens a cell is part of its text.
    const std::string_view line = lines_past(0);
    cells_ = split_line(line, delimiter_);
    if (delimiter_ != '\t' || cells_.size() != names_.size()) {
      refuse(size == 0 ? "a cell opens with a quote that is never closed; is the file cut short?"
                       : "text follows the quote that closes a cell; put the whole cell in quotes, "
                         R"(and write each quote inside it twice, as "" and not as \")");
    }
    consume(line.size());
    return true;
  }

  /// Whether the file begins with a row of data, whatever its delimiter. That row stays unread.
  bool name_unnamed_columns(const RowOptions& options) {
    const std::string_view lines = lines_past(kCsvChunkBytes);
    for (const char delimiter : delimiter_ + std::string(kDelimiters)) {
      if (arrow_.parse_csv_row(lines, delimiter, cells_) == 0) continue;
      std::vector<std::string> texts;
      for (const CsvCell& cell : cells_) texts.push_back(cell.text);
      names_ = options.unnamed_columns(texts);
      if (names_.empty()) continue;
      delimiter_ = delimiter;
      is_spaced_ = is_spaced(cells_);
      return true;
    }
    return false;
  }

  void read_header() {
    do {
      if (!read_row()) return;
    } while (count_filled(cells_) == 0);
    header_ = cells_;
    header_line_ = row_line_;
    is_spaced_ = is_spaced(header_);
    std::set<std::string> seen;
    for (const CsvCell& cell : header_) {
      std::string name(trimmed(cell.text, " \t"));
      if (name.empty()) name = fmt::format("{}{}", kUnnamed, names_.size());
      if (!seen.insert(name).second) {
        refuse(fmt::format("the header names two columns {}; rename one", excerpt(name)));
      }
      names_.push_back(std::move(name));
    }
  }

  /// An empty row, or the header again, as where files were joined.
  bool is_filler() const {
    if (names_.size() == 1) return cells_.size() == 1 && cells_[0].text.empty();
    return count_filled(cells_) == 0 ||
           std::ranges::equal(cells_, header_, {}, &CsvCell::text, &CsvCell::text);
  }

  void drop_spaces() {
    for (CsvCell& cell : std::span(cells_).subspan(1)) {
      if (cell.is_quoted || !cell.text.starts_with(' ')) continue;
      cell.text.erase(0, 1);
      if (!cell.text.starts_with('"')) continue;
      refuse("a space stands before the quote that opens a cell; remove those after delimiters");
    }
  }

  void check_cells() {
    while (cells_.size() > names_.size() && cells_.back().text.empty()) cells_.pop_back();
    const bool may_be_title = rows_ == 0 && count_filled(header_) == 1 && !header_[0].text.empty();
    if (may_be_title && count_filled(cells_) > 1) {
      refuse(fmt::format(
          "the row has {} cells, but line {} names only the column {}; if that is a title, remove "
          "what stands above the header, and otherwise put a cell that holds {} in quotes",
          cells_.size(), header_line_, excerpt(names_[0]), excerpt({&delimiter_, 1})));
    }
    if (cells_.size() == names_.size()) return;
    refuse(fmt::format(
        "the row has {} cell{}, but {} line {} has {}; give each row all its cells, and "
        "put one that holds {} or a line end in quotes",
        cells_.size(), cells_.size() == 1 ? "" : "s",
        header_.empty() ? "the row in" : "the header in", header_line_, names_.size(),
        excerpt({&delimiter_, 1})));
  }

  const ArrowLibrary& arrow_;
  TextStream stream_;
  bool has_more_ = true;
  std::exception_ptr fault_;  ///< It waits until the rows before it have been handed out.
  std::string text_;
  size_t at_ = 0;  ///< Where the unread text begins.
  int64_t line_ = 1;

  char delimiter_ = ',';
  CsvCells header_;
  int64_t header_line_ = 1;
  bool is_spaced_ = false;  ///< A space follows each delimiter, as in the header.
  std::vector<std::string> names_;
  int64_t rows_ = 0;
  CsvCells cells_;  ///< Of the row that was read last.
  int64_t row_line_ = 1;
};

}  // namespace

bool starts_with_csv_header(std::string_view text, bool has_text_name, const RowOptions& options) {
  const size_t end = text.find('\n');
  if (end == text.npos) return false;
  const auto is_wanted = [&](const CsvCell& cell) {
    const std::string_view name = trimmed(cell.text, "\"");
    return name == "text" || std::ranges::count(options.columns, name) > 0;
  };
  const auto is_identifier = [](const CsvCell& cell) {
    const std::string_view name = trimmed(cell.text, "\"");
    return !name.empty() && std::ranges::all_of(name, [&](unsigned char letter) {
      return std::isalpha(letter) != 0 || letter == '_' ||
             (std::isdigit(letter) != 0 && static_cast<char>(letter) != name[0]);
    });
  };
  return std::ranges::any_of(kDelimiters, [&](char delimiter) {
    const CsvCells cells = split_line(text.substr(0, end), delimiter);
    // Prose has a space after its commas.
    if (std::ranges::any_of(cells, [](auto& cell) { return cell.text.starts_with(' '); })) {
      return false;
    }
    if (std::ranges::any_of(cells, is_wanted)) return cells.size() > 1 || !has_text_name;
    return !has_text_name && cells.size() > 1 && std::ranges::all_of(cells, is_identifier);
  });
}

std::unique_ptr<RowFile> open_csv_rows(std::unique_ptr<ByteStream> bytes, std::string_view start,
                                       const RowOptions& options) {
  // Where every line ends in CRLF, an editor has done that to the lines within cells too.
  bool has_bare_feed = false;
  for (size_t at = start.find('\n', 1); at != start.npos; at = start.find('\n', at + 1)) {
    has_bare_feed = has_bare_feed || start[at - 1] != '\r';
  }
  return std::make_unique<CsvRows>(std::move(bytes), has_bare_feed ? LineEnds::kept : LineEnds::lf,
                                   options);
}

}  // namespace bevatron
