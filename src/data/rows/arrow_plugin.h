#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

// Apache Arrow's libraries take 50 MB, so they live in a plug-in that only Parquet, Arrow and CSV
// files open. This is all that the two sides share.

namespace bevatron {

inline constexpr const char* kArrowPlugin = "libbevatron_arrow.so";

/// What Arrow finds wrong with a file, in its own words.
class ArrowRefusal : public std::runtime_error {
 public:
  explicit ArrowRefusal(const std::string& reason, int64_t rows_before = 0)
      : std::runtime_error(reason), sound_rows(rows_before) {}

  int64_t sound_rows;  ///< Between those handed out and the fault, as far as is known.
};

/// Consecutive rows, with the contracts of RowChunk. They may outlive their table.
class ArrowRows {
 public:
  virtual ~ArrowRows() = default;

  virtual int64_t size() const = 0;
  virtual void append_json(int64_t row, std::string& json) const = 0;
  virtual bool add_strings(int64_t row, std::string_view key,
                           std::vector<std::string_view>& strings) const = 0;
};

class ArrowTable {
 public:
  virtual ~ArrowTable() = default;

  /// A few hundred kilobytes of rows, or null at the end.
  virtual std::unique_ptr<ArrowRows> next() = 0;
  /// From 0 to 1; 0 for a stream.
  virtual double share_read() const = 0;
};

struct CsvCell {
  std::string text;
  bool is_quoted = false;
};

/// `columns` is that of RowOptions. A descriptor stays the caller's.
class ArrowLibrary {
 public:
  using Columns = std::span<const std::string>;
  /// Fills as much as the stream still has, and gives the count.
  using Source = std::function<size_t(std::span<char>)>;

  virtual ~ArrowLibrary() = default;

  virtual std::unique_ptr<ArrowTable> open_parquet(int descriptor, Columns columns) const = 0;
  virtual std::unique_ptr<ArrowTable> open_ipc_file(int descriptor, Columns columns) const = 0;
  virtual std::unique_ptr<ArrowTable> open_ipc_stream(Source source, Columns columns) const = 0;
  /// The cells of the first row of `text`, and its bytes with the line end; 0 if it does not end.
  virtual size_t parse_csv_row(std::string_view text, char delimiter,
                               std::vector<CsvCell>& cells) const = 0;
};

extern "C" const ArrowLibrary* bevatron_arrow_library();

}  // namespace bevatron
