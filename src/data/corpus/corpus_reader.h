#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "data/corpus/text_stream.h"

namespace bevatron {

enum class CorpusFormat {
  plain_text,  ///< A record is a paragraph.
  json_lines,
  json_values,  ///< An array of objects, or objects that span lines.
};

/// Whole records of one file, not yet parsed: a unit of work.
struct CorpusChunk {
  struct Record {
    size_t begin;
    size_t end;
    int64_t line;  ///< Of its start, from 1.
  };

  Path file;
  CorpusFormat format;
  std::string text;
  std::vector<Record> records;
};

/// Cuts a corpus into chunks. Its memory depends on the longest record, not on the file.
class CorpusReader {
 public:
  explicit CorpusReader(const Path& path);

  CorpusFormat format() const { return format_; }
  int64_t file_position() const { return stream_.file_position(); }
  /// Nothing at the end of the file.
  std::optional<CorpusChunk> next();

 private:
  void read_block();
  void scan_lines();
  void scan_values();
  /// False if the text read so far ends first.
  bool skip_to_closing_quote();
  void scan_between_values(char letter);
  void open_record(size_t begin);
  void close_record(size_t end);
  void finish();

  Path path_;
  TextStream stream_;
  CorpusFormat format_ = CorpusFormat::plain_text;
  bool has_more_ = true;

  std::string text_;  ///< What has been read and not yet handed out; places count from its start.
  size_t scanned_ = 0;
  int64_t line_ = 1;
  std::vector<CorpusChunk::Record> records_;
  std::optional<CorpusChunk::Record> open_;
  size_t line_start_ = 0;
  // For json_values.
  int64_t depth_ = 0;
  bool in_array_ = false;
  bool in_string_ = false;
};

}  // namespace bevatron
