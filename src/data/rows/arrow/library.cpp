// Parquet files, Arrow's files and streams, and rows of CSV. All is read on the caller's thread.

#include <arrow/array/array_base.h>
#include <arrow/buffer.h>
#include <arrow/csv/parser.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/util/byte_size.h>
#include <fcntl.h>
#include <parquet/arrow/reader.h>
#include <parquet/file_reader.h>

#include <algorithm>
#include <numeric>

#include "data/rows/arrow/batch_rows.h"

namespace bevatron {
namespace {

using Batch = std::shared_ptr<arrow::RecordBatch>;
using Columns = ArrowLibrary::Columns;

constexpr int64_t kChunkBytes = 1 << 18;
constexpr int64_t kMaxChunkRows = 4096;

void check(const arrow::Status& status) {
  if (!status.ok()) throw ArrowRefusal(status.message());
}

template <class Value>
Value checked(arrow::Result<Value> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

/// Arrow's own allocator holds on to tens of megabytes.
arrow::MemoryPool* pool() { return arrow::system_memory_pool(); }

std::shared_ptr<arrow::io::ReadableFile> file_of(int descriptor) {
  return checked(arrow::io::ReadableFile::Open(::fcntl(descriptor, F_DUPFD_CLOEXEC, 0), pool()));
}

/// The places of `columns`, or of all if one of them is missing.
std::vector<int> chosen_fields(const arrow::Schema& schema, Columns columns) {
  std::vector<int> fields;
  for (const std::string& name : columns) fields.push_back(schema.GetFieldIndex(name));
  if (fields.empty() || std::ranges::min(fields) < 0) {
    fields.resize(schema.num_fields());
    std::iota(fields.begin(), fields.end(), 0);
  }
  return fields;
}

/// About what a batch holds.
struct BatchBytes {
  double written_out = 1;  ///< With each index of a dictionary replaced by its value.
  double dictionaries = 0;

  void add(const arrow::ArrayData& data) {
    for (const auto& buffer : data.buffers) {
      written_out += buffer ? static_cast<double>(buffer->size()) : 0;
    }
    for (const auto& child : data.child_data) add(*child);
    if (!data.dictionary || data.dictionary->length == 0) return;
    const auto bytes = static_cast<double>(arrow::util::TotalBufferSize(*data.dictionary));
    dictionaries += bytes;
    written_out +=
        bytes * static_cast<double>(data.length) / static_cast<double>(data.dictionary->length);
  }
};

/// The offsets of a stranger's file may point anywhere, and its strings may not be UTF-8.
void validate(const arrow::RecordBatch& batch) {
  check(batch.Validate());
  for (int k = 0; k < batch.num_columns(); ++k) {
    const auto column = batch.column(k);
    const arrow::Status status = column->ValidateFull();
    if (status.ok()) continue;
    int64_t row = 0;
    if (arrow::is_string(column->type_id()) && status.message().find("UTF8") != std::string::npos) {
      while (row + 1 < column->length() && column->Slice(row, 1)->ValidateFull().ok()) ++row;
      throw ArrowRefusal("'" + batch.column_name(k) + "' is not UTF-8", row);
    }
    throw ArrowRefusal("in '" + batch.column_name(k) + "': " + status.message());
  }
}

/// Cuts batches of any size into chunks.
class BatchedTable : public ArrowTable {
 public:
  std::unique_ptr<ArrowRows> next() final {
    while (!batch_ || taken_ >= batch_->num_rows()) {
      batch_.reset();
      batch_ = read_batch();
      if (!batch_) return nullptr;
      validate(*batch_);
      taken_ = 0;
      if (batch_->num_rows() > 0) measure();
    }
    return rows_of_batch(batch_->Slice(std::exchange(taken_, taken_ + chunk_rows_), chunk_rows_));
  }

 protected:
  /// Null at the end.
  virtual Batch read_batch() = 0;
  /// For a form that can choose. It starts small, since nothing tells how long a row is.
  int64_t good_batch_rows() const { return good_batch_rows_; }

 private:
  void measure() {
    BatchBytes bytes;
    for (const auto& column : batch_->column_data()) bytes.add(*column);
    const double rows_per_byte = static_cast<double>(batch_->num_rows()) / bytes.written_out;
    const auto rows_in = [&](double size) {
      return static_cast<int64_t>(std::clamp(size * rows_per_byte, 1.0, 1e6));
    };
    chunk_rows_ = std::min(rows_in(kChunkBytes), kMaxChunkRows);
    // Each batch brings whole dictionaries, which must not be most of the work.
    good_batch_rows_ =
        std::min(4 * good_batch_rows_, std::max(chunk_rows_, rows_in(bytes.dictionaries)));
  }

  Batch batch_;
  int64_t taken_ = 0;
  int64_t chunk_rows_ = 1;
  int64_t good_batch_rows_ = 4;
};

/// It holds a page of each column at a time, however large a row group is.
class ParquetTable final : public BatchedTable {
 public:
  ParquetTable(int descriptor, Columns columns) {
    parquet::ReaderProperties pages(pool());
    pages.enable_buffered_stream();
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties arrays(/*use_threads=*/false);
    arrays.set_pre_buffer(false);
    arrays.set_arrow_extensions_enabled(true);
    arrays.set_batch_size(good_batch_rows());
    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(file_of(descriptor), pages));
    file_ = checked(builder.memory_pool(pool())->properties(arrays)->Build());

    const auto metadata = file_->parquet_reader()->metadata();
    std::vector<int> groups(metadata->num_row_groups());
    std::iota(groups.begin(), groups.end(), 0);
    batches_ = checked(file_->GetRecordBatchReader(groups, leaves(*metadata->schema(), columns)));
    total_rows_ = metadata->num_rows();
  }

  double share_read() const override {
    return static_cast<double>(rows_) / static_cast<double>(std::max(total_rows_, rows_ + 1));
  }

 private:
  /// Parquet stores a nested field as several columns.
  std::vector<int> leaves(const parquet::SchemaDescriptor& stored, Columns columns) const {
    std::shared_ptr<arrow::Schema> schema;
    check(file_->GetSchema(&schema));
    const std::vector<int> fields = chosen_fields(*schema, columns);
    std::vector<int> found;
    for (int leaf = 0; leaf < stored.num_columns(); ++leaf) {
      const int field = stored.group_node()->FieldIndex(*stored.GetColumnRoot(leaf));
      if (std::ranges::count(fields, field) > 0) found.push_back(leaf);
    }
    return found;
  }

  Batch read_batch() override {
    file_->set_batch_size(good_batch_rows());
    Batch batch = checked(batches_->Next());
    if (!batch && rows_ < total_rows_) throw ArrowRefusal("it has fewer rows than it says");
    rows_ += batch ? batch->num_rows() : 0;
    return batch;
  }

  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  int64_t total_rows_ = 0;
  int64_t rows_ = 0;
};

arrow::ipc::IpcReadOptions ipc_options() {
  auto options = arrow::ipc::IpcReadOptions::Defaults();
  options.memory_pool = pool();
  options.use_threads = false;
  return options;
}

class IpcFileTable final : public BatchedTable {
 public:
  IpcFileTable(int descriptor, Columns columns) {
    using Reader = arrow::ipc::RecordBatchFileReader;
    const auto file = file_of(descriptor);
    auto options = ipc_options();
    options.included_fields = chosen_fields(*checked(Reader::Open(file))->schema(), columns);
    file_ = checked(Reader::Open(file, options));
  }

  double share_read() const override {
    return std::max(index_ - 1.0, 0.0) / std::max(file_->num_record_batches(), 1);
  }

 private:
  Batch read_batch() override {
    if (index_ == file_->num_record_batches()) return nullptr;
    return checked(file_->ReadRecordBatch(index_++));
  }

  std::shared_ptr<arrow::ipc::RecordBatchFileReader> file_;
  int index_ = 0;
};

class SourceStream final : public arrow::io::InputStream {
 public:
  explicit SourceStream(ArrowLibrary::Source source) : source_(std::move(source)) {}

  bool ran_dry() const { return ran_dry_; }
  bool has_more() const {
    char byte = 0;
    return source_({&byte, 1}) > 0;
  }

  arrow::Status Close() override { return arrow::Status::OK(); }
  bool closed() const override { return false; }
  arrow::Result<int64_t> Tell() const override { return position_; }

  arrow::Result<int64_t> Read(int64_t size, void* into) override {
    const auto count =
        static_cast<int64_t>(source_({static_cast<char*>(into), static_cast<size_t>(size)}));
    ran_dry_ = ran_dry_ || count < size;
    position_ += count;
    return count;
  }

  /// The buffer grows as bytes come, since a damaged stream may ask for any size.
  arrow::Result<std::shared_ptr<arrow::Buffer>> Read(int64_t size) override {
    ARROW_ASSIGN_OR_RAISE(auto buffer, arrow::AllocateResizableBuffer(0, pool()));
    int64_t filled = 0;
    while (filled < size && !ran_dry_) {
      ARROW_RETURN_NOT_OK(buffer->Resize(std::min(size, 4 * filled + 64 * kChunkBytes)));
      filled += Read(buffer->size() - filled, buffer->mutable_data() + filled).ValueUnsafe();
    }
    ARROW_RETURN_NOT_OK(buffer->Resize(filled, /*shrink_to_fit=*/false));
    return buffer;
  }

 private:
  ArrowLibrary::Source source_;
  int64_t position_ = 0;
  bool ran_dry_ = false;
};

class IpcStreamTable final : public BatchedTable {
 public:
  IpcStreamTable(ArrowLibrary::Source source, Columns columns)
      : bytes_(std::move(source)),
        batches_(checked(arrow::ipc::RecordBatchStreamReader::Open(&bytes_, ipc_options()))),
        fields_(chosen_fields(*batches_->schema(), columns)) {}

  double share_read() const override { return 0; }

 private:
  Batch read_batch() override {
    if (const Batch batch = checked(batches_->Next()))
      return checked(batch->SelectColumns(fields_));
    if (bytes_.ran_dry()) throw ArrowRefusal("the mark of its end is missing");
    if (bytes_.has_more()) throw ArrowRefusal("other bytes follow its end");
    return nullptr;
  }

  SourceStream bytes_;
  std::shared_ptr<arrow::RecordBatchReader> batches_;
  std::vector<int> fields_;
};

class Library final : public ArrowLibrary {
 public:
  std::unique_ptr<ArrowTable> open_parquet(int descriptor, Columns columns) const override {
    return std::make_unique<ParquetTable>(descriptor, columns);
  }

  std::unique_ptr<ArrowTable> open_ipc_file(int descriptor, Columns columns) const override {
    return std::make_unique<IpcFileTable>(descriptor, columns);
  }

  std::unique_ptr<ArrowTable> open_ipc_stream(Source source, Columns columns) const override {
    return std::make_unique<IpcStreamTable>(std::move(source), columns);
  }

  size_t parse_csv_row(std::string_view text, char delimiter,
                       std::vector<CsvCell>& cells) const override {
    auto options = arrow::csv::ParseOptions::Defaults();
    options.delimiter = delimiter;
    options.ignore_empty_lines = false;
    arrow::csv::BlockParser parser(pool(), options, /*num_cols=*/-1, /*first_row=*/-1,
                                   /*max_num_rows=*/1);
    uint32_t size = 0;
    const arrow::Status status = parser.Parse(text, &size);
    if (!status.IsInvalid()) check(status);  // Arrow calls a first row that does not end invalid.
    cells.clear();
    if (!status.ok() || parser.num_rows() == 0) return 0;
    check(parser.VisitLastRow([&](const uint8_t* bytes, uint32_t count, bool quoted, auto...) {
      cells.push_back({std::string(reinterpret_cast<const char*>(bytes), count), quoted});
      return arrow::Status::OK();
    }));
    return size;
  }
};

}  // namespace

const ArrowLibrary* bevatron_arrow_library() {
  static const Library library;
  return &library;
}

}  // namespace bevatron
