#pragma once

#include <memory>
#include <string>

#include "data/rows/byte_stream.h"
#include "data/rows/reader.h"

// What each form of file implements.

namespace bevatron {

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

/// Makes room for simdjson behind `json`, and gives it without that.
std::string_view padded_json(std::string& json);

}  // namespace bevatron
