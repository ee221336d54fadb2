#include "data/rows/byte_stream.h"

#include <archive.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <span>
#include <utility>

#include "base/error.h"
#include "data/rows/inputs.h"

namespace bevatron {
namespace {

constexpr int kBlockBytes = 1 << 18;

}  // namespace

/// libarchive unpacks zstd, xz and bzip2. It never looks at gzip's checksum, and so it reads the
/// file through zlib, which does. Each passes on unchanged what is not its own.
class ByteStream::Unpacker {
 public:
  explicit Unpacker(const Path& path) : name_(input_name(path)) {
    file_.reset(path == "-" ? gzdopen(::dup(STDIN_FILENO), "rb") : gzopen(path.c_str(), "rbe"));
    if (!file_) fail("cannot read {}: {}", name_, system_message(errno));
    gzbuffer(file_.get(), kBlockBytes / 2);
    archive* const stream = stream_.get();
    archive_read_support_filter_zstd(stream);
    archive_read_support_filter_xz(stream);
    archive_read_support_filter_bzip2(stream);
    archive_read_support_format_raw(stream);
    archive_read_support_format_empty(stream);
    check(archive_read_open(stream, this, nullptr, feed, nullptr));
    archive_entry* entry = nullptr;
    is_empty_ = check(archive_read_next_header(stream, &entry)) == ARCHIVE_EOF;
  }

  /// Fills `block` unless the stream ends, and returns the count of bytes.
  int64_t read(std::span<char> block) {
    const int64_t count =
        is_empty_ ? 0 : check(archive_read_data(stream_.get(), block.data(), block.size()));
    // bzip2's filter stops in silence at a later stream whose header is broken.
    if (count < std::ssize(block) && archive_filter_bytes(stream_.get(), -1) < fed_bytes_) {
      fail_damaged("other bytes follow its end");
    }
    return count;
  }

  bool is_compressed() const {
    return gzdirect(file_.get()) == 0 || archive_filter_count(stream_.get()) > 1;
  }

  int64_t file_position() const { return std::max<int64_t>(gzoffset(file_.get()), 0); }

 private:
  /// libarchive's source of bytes, through which no exception may pass.
  static la_ssize_t feed(archive* /*stream*/, void* unpacker, const void** bytes) {
    auto& self = *static_cast<Unpacker*>(unpacker);
    const int count = gzread(self.file_.get(), self.input_.data(), kBlockBytes);
    self.system_code_ = errno;
    gzerror(self.file_.get(), &self.zlib_code_);
    if (self.zlib_code_ != Z_OK) return ARCHIVE_FATAL;
    self.fed_bytes_ += count;
    *bytes = self.input_.data();
    return count;
  }

  int64_t check(int64_t result) const {
    if (zlib_code_ == Z_ERRNO) fail("cannot read {}: {}", name_, system_message(system_code_));
    if (zlib_code_ != Z_OK) {
      fail("{} is a gzip file that is {}; copy it again", name_,
           zlib_code_ == Z_BUF_ERROR ? "cut short" : "damaged");
    }
    if (result < 0) fail_damaged(archive_error_string(stream_.get()));
    return result;
  }

  [[noreturn]] void fail_damaged(const char* reason) const {
    fail("{} is a compressed file that is cut short or damaged ({}); copy it again", name_,
         reason != nullptr ? reason : "it cannot be unpacked");
  }

  std::string name_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_{nullptr, gzclose};
  std::string input_ = std::string(kBlockBytes, 0);
  std::unique_ptr<archive, int (*)(archive*)> stream_{archive_read_new(), archive_read_free};
  int64_t fed_bytes_ = 0;
  int zlib_code_ = Z_OK;
  int system_code_ = 0;
  bool is_empty_ = false;
};

ByteStream::ByteStream(Path path)
    : path_(std::move(path)),
      name_(input_name(path_)),
      unpacker_(std::make_unique<Unpacker>(path_)),
      file_bytes_(is_pipe(path_) ? 0 : File::open_for_reading(path_).size()) {
  advance();
}

ByteStream::~ByteStream() = default;

bool ByteStream::is_plain_file() const { return file_bytes_ > 0 && !unpacker_->is_compressed(); }

double ByteStream::share_read() const {
  if (file_bytes_ == 0) return 0;
  return static_cast<double>(std::min(unpacker_->file_position(), file_bytes_)) /
         static_cast<double>(file_bytes_);
}

bool ByteStream::is_last() const { return block_.size() < kBlockBytes; }

void ByteStream::advance() {
  block_.resize(kBlockBytes);
  block_.resize(unpacker_->read(block_));
}

TextStream::TextStream(std::unique_ptr<ByteStream> bytes, LineEnds line_ends)
    : bytes_(std::move(bytes)), decoder_(bytes_->name(), Unmarked::utf8, line_ends) {}

bool TextStream::read(std::string& text) {
  if (!std::exchange(is_first_, false)) bytes_->advance();
  decoder_.decode(bytes_->block(), bytes_->is_last(), text);
  return !bytes_->is_last();
}

}  // namespace bevatron
