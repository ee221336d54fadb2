#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "base/log.h"

// The one reader of data files. Whatever its form and compression, a file is a sequence of rows.

namespace bevatron {

struct RowPlace {
  Path file;
  int64_t row = 0;   ///< In its file, from 1.
  int64_t line = 0;  ///< Of its start, from 1; 0 in a form that has no lines.

  /// "a.jsonl, line 3", "a.csv, line 12 (row 3)" or "a.parquet, row 3"
  std::string text() const;
};

enum class RowForm { text, json, csv, parquet, arrow };

/// Consecutive rows of one file: a unit of work, for one thread at a time.
class RowChunk {
 public:
  virtual ~RowChunk() = default;

  virtual RowForm form() const = 0;
  virtual int64_t size() const = 0;
  virtual RowPlace place(int64_t row) const = 0;

  /// The row as the text of one JSON object. It lasts until the next call, and is followed by as
  /// many readable bytes as simdjson needs. A row of a JSON file is as it is written, and has not
  /// been checked. docs/reference/formats.md says what the other forms become.
  virtual std::string_view json(int64_t row) = 0;

  /// A short cut past json(): adds the string, or each string of the list, that the row has under
  /// `key`, and nothing for null. They last as long as the chunk. If this gives false, ask json().
  /// Plain text answers to any key.
  virtual bool add_strings(int64_t row, std::string_view key,
                           std::vector<std::string_view>& strings) const = 0;

  /// Calls `take` with each row's index. An Error that it throws gets the row's place in front.
  void for_each(const std::function<void(int64_t row)>& take) const;
};

/// What a row of plain text is.
enum class TextUnit { paragraph, line, file };

struct RowOptions {
  int threads = 0;  ///< 0 uses every core.
  /// If a table has all of these columns, its others are not read. Empty reads all.
  std::vector<std::string> columns;
  TextUnit text_unit = TextUnit::paragraph;
  /// For CSV files that may have no header: the columns' names if `cells`, the first row, are data.
  std::function<std::vector<std::string>(std::span<const std::string> cells)> unnamed_columns;
  /// What a line of progress says has been done; by default the count of rows.
  std::function<std::string()> progress;
};

/// What is left to do for a chunk, in the order of the input. The chunk is gone by then.
using InOrder = std::function<void()>;

/// Reads `files`, as expand_inputs gives them, and calls `work` with each chunk on one of several
/// threads. What it returns, unless empty, is called on the caller's thread. Only a few chunks per
/// thread exist at a time. Of several errors, the first in the input is thrown. The log gets the
/// form of the files, and progress every few seconds.
void read_rows(const std::vector<Path>& files, const RowOptions& options, const Log& log,
               const std::function<InOrder(RowChunk&)>& work);

}  // namespace bevatron
