#pragma once

#include <memory>
#include <string>

#include "data/rows/byte_stream.h"
#include "data/rows/reader.h"

// What each form of file implements.

namespace bevatron {

class ArrowLibrary;

/// A row of more bytes is refused.
inline constexpr size_t kMaxRowBytes = size_t{1} << 30;

/// Cuts a file into chunks. Its memory depends on the longest row, not on the file.
class RowFile {
 public:
  virtual ~RowFile() = default;

  /// "JSON records"
  virtual std::string description() const = 0;
  /// How much of the file has been read, from 0 to 1; 0 for a pipe.
  virtual double share_read() const = 0;
  /// Null at the end of the file.
  virtual std::unique_ptr<RowChunk> next() = 0;
};

/// Finds the form from the file's first bytes and its name. `options` must outlive the result.
std::unique_ptr<RowFile> open_rows(const Path& file, const RowOptions& options);

enum class TextLayout {
  plain,
  json_lines,
  json_values,  ///< An array of objects, or objects that span lines.
};

std::unique_ptr<RowFile> open_text_rows(std::unique_ptr<ByteStream> bytes, TextLayout layout,
                                        TextUnit unit);

enum class TableLayout { parquet, ipc_file, ipc_stream };

std::unique_ptr<RowFile> open_table_rows(std::unique_ptr<ByteStream> bytes, TableLayout layout,
                                         const RowOptions& options);

/// `start` is the text of the first block, with its own line ends.
std::unique_ptr<RowFile> open_csv_rows(std::unique_ptr<ByteStream> bytes, std::string_view start,
                                       const RowOptions& options);
/// For a file whose name does not say that it is CSV.
bool starts_with_csv_header(std::string_view text, bool has_text_name, const RowOptions& options);

/// Opens the plug-in. Without it, the error says that `file`, which is of that form, needs it.
const ArrowLibrary& arrow_library(std::string_view file, std::string_view form);

/// Makes room for simdjson behind `json`, and gives it without that.
std::string_view padded_json(std::string& json);

}  // namespace bevatron
