// Rows of Parquet and Arrow files, by way of the plug-in.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "base/shared_library.h"
#include "data/rows/arrow_plugin.h"
#include "data/rows/row_file.h"

namespace bevatron {
namespace {

class TableChunk final : public RowChunk {
 public:
  TableChunk(RowPlace first, RowForm form, std::unique_ptr<ArrowRows> rows)
      : first_(std::move(first)), form_(form), rows_(std::move(rows)) {}

  RowForm form() const override { return form_; }
  int64_t size() const override { return rows_->size(); }
  RowPlace place(int64_t row) const override { return {first_.file, first_.row + row}; }

  std::string_view json(int64_t row) override {
    json_.clear();
    rows_->append_json(row, json_);
    return padded_json(json_);
  }

  bool add_strings(int64_t row, std::string_view key,
                   std::vector<std::string_view>& strings) const override {
    return rows_->add_strings(row, key, strings);
  }

 private:
  RowPlace first_;
  RowForm form_;
  std::unique_ptr<ArrowRows> rows_;
  std::string json_;
};

/// A file whose index is at its end must be read at any place. What comes compressed or through a
/// pipe is first copied to a temporary file that has no name.
File seekable_file(ByteStream& bytes) {
  if (bytes.is_plain_file()) return File::open_for_reading(bytes.path());
  const char* folder = std::getenv("TMPDIR");
  std::string name = Path(folder != nullptr ? folder : "/tmp") / "bevatron-table-XXXXXX";
  if (::close(::mkostemp(name.data(), O_CLOEXEC)) != 0) {
    fail("{} must be copied to be read, but {} cannot be created; set TMPDIR to a folder with room",
         bytes.name(), name);
  }
  File writer = File::create(name);
  File reader = File::open_for_reading(name);
  ::unlink(name.c_str());
  // Of files that `cat` has joined, only one would be read.
  constexpr std::string_view kSeams[] = {"PAR1PAR1\x15", {"ARROW1ARROW1\0", 13}};
  for (std::string recent;; bytes.advance()) {
    recent.erase(0, recent.size() - std::min(recent.size(), kSeams[1].size()));
    recent += bytes.block();
    if (std::ranges::any_of(kSeams, [&](auto seam) { return recent.find(seam) != recent.npos; })) {
      fail("{} holds several Parquet or Arrow files, which cannot be joined; name the files",
           bytes.name());
    }
    writer.write(bytes.block());
    if (bytes.is_last()) return reader;
  }
}

class TableRows final : public RowFile {
 public:
  TableRows(std::unique_ptr<ByteStream> bytes, TableLayout layout, ArrowLibrary::Columns columns)
      : bytes_(std::move(bytes)), layout_(layout), unread_(bytes_->block()) {
    const ArrowLibrary& arrow = arrow_library(bytes_->name(), description());
    call([&] {
      if (layout == TableLayout::ipc_stream) {
        table_ =
            arrow.open_ipc_stream([this](std::span<char> into) { return fill(into); }, columns);
        return;
      }
      const File file = seekable_file(*bytes_);
      table_ = layout == TableLayout::parquet ? arrow.open_parquet(file.descriptor(), columns)
                                              : arrow.open_ipc_file(file.descriptor(), columns);
    });
  }

  std::string description() const final {
    return layout_ == TableLayout::parquet ? "Parquet" : "Arrow";
  }

  double share_read() const override {
    return layout_ == TableLayout::ipc_stream ? bytes_->share_read() : table_->share_read();
  }

  std::unique_ptr<RowChunk> next() override {
    std::unique_ptr<ArrowRows> rows;
    call([&] { rows = table_->next(); });
    if (!rows) return nullptr;
    RowPlace first{bytes_->path(), std::exchange(row_, row_ + rows->size())};
    return std::make_unique<TableChunk>(
        std::move(first), layout_ == TableLayout::parquet ? RowForm::parquet : RowForm::arrow,
        std::move(rows));
  }

 private:
  template <class Action>
  void call(const Action& action) const {
    try {
      action();
    } catch (const Error&) {
      throw;
    } catch (const ArrowRefusal& error) {
      refuse(error.what(), error.sound_rows);
    } catch (const std::exception& error) {  // Parquet's own, or no memory for a damaged size.
      refuse(error.what(), 0);
    }
  }

  [[noreturn]] void refuse(std::string reason, int64_t sound_rows) const {
    std::erase_if(reason, [](char letter) { return letter < ' ' || letter > '~'; });
    fail("{}{}: this {} file is cut short or damaged ({}); download or write it again",
         bytes_->name(), table_ ? fmt::format(", from row {}", row_ + sound_rows) : "",
         description(), reason);
  }

  size_t fill(std::span<char> into) {
    size_t count = 0;
    while (count < into.size() && !(unread_.empty() && bytes_->is_last())) {
      if (unread_.empty()) {
        bytes_->advance();
        unread_ = bytes_->block();
      }
      const size_t copied = unread_.copy(into.data() + count, into.size() - count);
      unread_.remove_prefix(copied);
      count += copied;
    }
    return count;
  }

  std::unique_ptr<ByteStream> bytes_;
  TableLayout layout_;
  std::string_view unread_;  ///< Of the stream's block.
  std::unique_ptr<ArrowTable> table_;
  int64_t row_ = 1;
};

}  // namespace

const ArrowLibrary& arrow_library(std::string_view file, std::string_view form) {
  try {
    return *BEVATRON_SYMBOL(SharedLibrary({kArrowPlugin}), bevatron_arrow_library)();
  } catch (const Error& error) {
    fail(
        "{} is {}, which needs {}. That is built where Apache Arrow is found, as by scripts/build, "
        "and installed in lib/bevatron; JSON Lines needs none. The loader says: {}",
        file, form, kArrowPlugin, error.what());
  }
}

std::unique_ptr<RowFile> open_table_rows(std::unique_ptr<ByteStream> bytes, TableLayout layout,
                                         const RowOptions& options) {
  return std::make_unique<TableRows>(std::move(bytes), layout, options.columns);
}

}  // namespace bevatron
