#include "data/rows/row_file.h"

#include <simdjson.h>

#include <algorithm>

#include "base/error.h"
#include "data/rows/file_names.h"

namespace bevatron {
namespace {

std::string_view after_blanks(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
}

bool starts_with_object(std::string_view text) {
  return text.starts_with('{') && after_blanks(text.substr(1)).starts_with('"');
}

/// Whether the first line stops where JSON must go on.
bool first_line_continues(std::string_view text) {
  const size_t end = text.find('\n');
  if (end == text.npos) return false;
  const char last = text[text.find_last_not_of(" \t\r\n", end)];
  return std::string_view("{[,:").find(last) != text.npos;
}

/// The content decides. A JSON name only keeps a broken first record from passing as plain text.
TextLayout layout_of(std::string_view text, bool has_json_name) {
  text = after_blanks(text);
  if (starts_with_object(text)) {
    return first_line_continues(text) ? TextLayout::json_values : TextLayout::json_lines;
  }
  if (text.starts_with('[') &&
      (starts_with_object(after_blanks(text.substr(1))) || has_json_name)) {
    return TextLayout::json_values;
  }
  return has_json_name ? TextLayout::json_lines : TextLayout::plain;
}

std::optional<TableLayout> table_layout_of(std::string_view start) {
  using namespace std::string_view_literals;
  // Thrift's first byte tells Parquet from a text that begins alike.
  if (start.starts_with("PAR1\x15")) return TableLayout::parquet;
  if (start.starts_with("ARROW1\0\0"sv)) return TableLayout::ipc_file;
  if (start.starts_with("\xFF\xFF\xFF\xFF")) return TableLayout::ipc_stream;
  return std::nullopt;
}

void refuse_containers(const ByteStream& bytes) {
  const std::string_view start = bytes.block();
  if (start.starts_with("PK\x03\x04")) {
    fail("{} is a zip archive or a spreadsheet; unpack it, or save it as CSV", bytes.name());
  }
  if (start.size() > 512 && start.substr(257, 5) == "ustar" && start[99] == '\0') {
    fail("{} is a tar archive; unpack it, and name the folder", bytes.name());
  }
  if (start.starts_with("version https://git-lfs.github.com/")) {
    fail("{} is only Git LFS's pointer to the data; run `git lfs pull` in its folder",
         bytes.name());
  }
}

}  // namespace

std::string_view padded_json(std::string& json) {
  const size_t size = json.size();
  return std::string_view(json.append(simdjson::SIMDJSON_PADDING, ' ')).substr(0, size);
}

std::unique_ptr<RowFile> open_rows(const Path& file, const RowOptions& options) {
  auto bytes = std::make_unique<ByteStream>(file);
  refuse_containers(*bytes);
  const std::optional<RowForm> named = form_of_name(file);
  if (const std::optional<TableLayout> table = table_layout_of(bytes->block())) {
    return open_table_rows(std::move(bytes), *table, options);
  }
  if (named == RowForm::parquet || named == RowForm::arrow) {
    fail("{} is named as {} file, but {}; download it again, or rename it", bytes->name(),
         named == RowForm::parquet ? "a Parquet" : "an Arrow",
         bytes->block().empty() ? "is empty" : "begins with " + excerpt(bytes->block()));
  }
  std::string start;
  TextDecoder(bytes->name(), Unmarked::utf8, LineEnds::kept)
      .decode(bytes->block(), bytes->is_last(), start);
  const TextLayout layout = layout_of(start, named == RowForm::json);
  const bool may_be_csv = layout == TextLayout::plain && options.text_unit == TextUnit::paragraph;
  if ((layout == TextLayout::plain && named == RowForm::csv) ||
      (may_be_csv && starts_with_csv_header(start, named == RowForm::text, options))) {
    return open_csv_rows(std::move(bytes), start, options);
  }
  return open_text_rows(std::move(bytes), layout, options.text_unit);
}

}  // namespace bevatron
