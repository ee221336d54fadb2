#include "data/rows/byte_stream.h"

#include <archive.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <exception>
#include <new>
#include <span>
#include <utility>

#include "base/error.h"
#include "data/rows/file_names.h"
#include "data/rows/inputs.h"

namespace bevatron {
namespace {

constexpr int kBlockBytes = 1 << 18;

}  // namespace

/// The bytes of a file, unpacked if it is gzip. libarchive never looks at gzip's checksum, and both
/// it and gzread stop in silence at a later member whose header is broken.
class GzipSource {
 public:
  explicit GzipSource(const Path& path)
      : name_(input_name(path)),
        file_(path == "-" ? ::fdopen(::dup(STDIN_FILENO), "rb") : std::fopen(path.c_str(), "rbe"),
              std::fclose) {
    if (!file_) fail("cannot read {}: {}", name_, system_message(errno));
    refill();
    is_gzip_ = unread_.starts_with("\x1F\x8B");
    if (is_gzip_ && inflateInit2(&zlib_, MAX_WBITS + 16) != Z_OK) throw std::bad_alloc();
  }
  GzipSource(const GzipSource&) = delete;
  GzipSource& operator=(const GzipSource&) = delete;
  ~GzipSource() { inflateEnd(&zlib_); }

  bool is_gzip() const { return is_gzip_; }
  int64_t position() const { return read_bytes_ - std::ssize(unread_); }

  /// Empty at the end. It lasts until the next call.
  std::string_view next() {
    while (refill()) {
      if (!is_gzip_) return std::exchange(unread_, {});
      if (const std::string_view bytes = unpack(); !bytes.empty()) return bytes;
    }
    if (zlib_.total_in > 0) fail("{} is a gzip file that is cut short; copy it again", name_);
    return {};
  }

 private:
  /// False if nothing is left.
  bool refill() {
    if (!unread_.empty()) return true;
    unread_ = {packed_.data(), std::fread(packed_.data(), 1, packed_.size(), file_.get())};
    if (std::ferror(file_.get()) != 0) fail("cannot read {}: {}", name_, system_message(errno));
    read_bytes_ += std::ssize(unread_);
    return !unread_.empty();
  }

  std::string_view unpack() {
    // Zeros may pad a member.
    while (zlib_.total_in == 0 && unread_.starts_with('\0')) unread_.remove_prefix(1);
    if (unread_.empty()) return {};
    unpacked_.resize(kBlockBytes);
    zlib_.next_in = reinterpret_cast<Bytef*>(packed_.data()) + (unread_.data() - packed_.data());
    zlib_.avail_in = unread_.size();
    zlib_.next_out = reinterpret_cast<Bytef*>(unpacked_.data());
    zlib_.avail_out = kBlockBytes;
    const int code = inflate(&zlib_, Z_NO_FLUSH);
    if (code != Z_OK && code != Z_STREAM_END) {
      fail("{} is a gzip file that is damaged; copy it again", name_);
    }
    unread_.remove_prefix(unread_.size() - zlib_.avail_in);
    const std::string_view bytes(unpacked_.data(), kBlockBytes - zlib_.avail_out);
    if (code == Z_STREAM_END) inflateReset(&zlib_);
    return bytes;
  }

  std::string name_;
  std::unique_ptr<FILE, int (*)(FILE*)> file_;
  std::string packed_ = std::string(kBlockBytes, 0);
  std::string_view unread_;  ///< Of packed_.
  int64_t read_bytes_ = 0;
  bool is_gzip_ = false;
  z_stream zlib_{};  ///< Its total_in is 0 between members.
  std::string unpacked_;
};

/// libarchive unpacks zstd, xz and bzip2, and passes on unchanged what is none of them.
class ByteStream::Unpacker {
 public:
  explicit Unpacker(const Path& path) : name_(input_name(path)), source_(path) {
    archive* const stream = stream_.get();
    archive_read_support_filter_zstd(stream);
    archive_read_support_filter_xz(stream);
    archive_read_support_filter_bzip2(stream);
    archive_read_support_format_raw(stream);
    archive_read_support_format_empty(stream);
    check(archive_read_open(stream, this, nullptr, feed, nullptr));
    archive_entry* entry = nullptr;
    is_empty_ = check(archive_read_next_header(stream, &entry)) == ARCHIVE_EOF;
    if (source_.position() == 0 && has_compressed_name(path)) fail_damaged("it has no bytes");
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
    return source_.is_gzip() || archive_filter_count(stream_.get()) > 1;
  }

  int64_t file_position() const { return source_.position(); }

 private:
  /// libarchive's source of bytes, through which no exception may pass.
  static la_ssize_t feed(archive* /*stream*/, void* unpacker, const void** bytes) {
    auto& self = *static_cast<Unpacker*>(unpacker);
    try {
      const std::string_view next = self.source_.next();
      self.fed_bytes_ += std::ssize(next);
      *bytes = next.data();
      return std::ssize(next);
    } catch (...) {
      self.fault_ = std::current_exception();
      return ARCHIVE_FATAL;
    }
  }

  int64_t check(int64_t result) const {
    if (fault_) std::rethrow_exception(fault_);
    if (result < 0) fail_damaged(archive_error_string(stream_.get()));
    return result;
  }

  [[noreturn]] void fail_damaged(const char* reason) const {
    fail("{} is a compressed file that is cut short or damaged ({}); copy it again", name_,
         reason != nullptr ? reason : "it cannot be unpacked");
  }

  std::string name_;
  GzipSource source_;
  std::unique_ptr<archive, int (*)(archive*)> stream_{archive_read_new(), archive_read_free};
  int64_t fed_bytes_ = 0;
  std::exception_ptr fault_;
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
