#include "data/energon/tar.h"

#include <archive.h>
#include <archive_entry.h>

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/text.h"

namespace bevatron {
namespace {

using Archive = std::unique_ptr<archive, int (*)(archive*)>;

std::string_view reason_of(archive* tar) {
  const char* reason = archive_error_string(tar);
  return reason != nullptr ? reason : "it is damaged";
}

/// Names that begin with __WORD__ hold notes about the data set.
bool is_metadata(std::string_view path) {
  const std::string_view first = path.substr(0, path.find('/'));
  return first.size() >= 4 && first.starts_with("__") && first.ends_with("__");
}

/// Walks over the members that belong to samples.
class MemberReader {
 public:
  explicit MemberReader(std::span<const std::byte> bytes)
      : tar_(archive_read_new(), archive_read_free), size_(std::ssize(bytes)) {
    archive_read_support_format_tar(tar_.get());
    if (archive_read_open_memory(tar_.get(), bytes.data(), bytes.size()) != ARCHIVE_OK) give_up();
  }

  /// False at the end.
  bool next() {
    while (true) {
      // A name that the locale cannot spell is only a warning, and keeps its bytes.
      const int status = archive_read_next_header(tar_.get(), &entry_);
      if (status == ARCHIVE_EOF) return false;
      if (status != ARCHIVE_OK && status != ARCHIVE_WARN) give_up();
      const char* path = archive_entry_pathname(entry_);
      if (path != nullptr && archive_entry_filetype(entry_) == AE_IFREG && split(path)) return true;
    }
  }

  uint64_t position() const { return archive_read_header_position(tar_.get()); }
  const std::string& name() const { return name_; }

  TarMember member() {
    const int64_t size = archive_entry_size(entry_);
    if (size < 0 || size > size_) fail("the member {} is cut short", excerpt(name_));
    TarMember member{extension_, std::string(size, '\0')};
    if (archive_read_data(tar_.get(), member.contents.data(), size) != size) give_up();
    return member;
  }

 private:
  [[noreturn]] void give_up() const {
    fail("not a whole, uncompressed tar ({})", reason_of(tar_.get()));
  }

  bool split(std::string_view path) {
    const size_t file_name = path.rfind('/') + 1;
    const size_t dot = path.find('.', file_name);
    if (dot == path.npos || dot == file_name || is_metadata(path)) return false;
    name_ = path.substr(0, dot);
    extension_ = path.substr(dot + 1);
    return true;
  }

  Archive tar_;
  int64_t size_;
  archive_entry* entry_ = nullptr;
  std::string name_;
  std::string extension_;
};

}  // namespace

std::vector<uint64_t> index_tar(std::span<const std::byte> tar,
                                const std::function<void(const std::string&)>& on_name) {
  MemberReader reader(tar);
  std::vector<uint64_t> offsets;
  std::string name;
  while (reader.next()) {
    if (reader.name() == name) continue;
    name = reader.name();
    offsets.push_back(reader.position());
    if (on_name) on_name(name);
  }
  offsets.push_back(reader.position());
  return offsets;
}

TarSample read_tar_sample(std::span<const std::byte> bytes) {
  MemberReader reader(bytes);
  TarSample sample;
  size_t total = 0;
  while (reader.next()) {
    if (sample.members.empty()) sample.name = reader.name();
    if (reader.name() != sample.name) {
      fail("the index puts {} and {} into one sample; it is out of date", excerpt(sample.name),
           excerpt(reader.name()));
    }
    total += sample.members.emplace_back(reader.member()).contents.size();
    if (total > bytes.size()) fail("{} has sparse members", excerpt(sample.name));
  }
  if (sample.members.empty()) fail("the index points at no sample; it is out of date");
  return sample;
}

Path tar_index_path(const Path& tar) { return tar.string() + ".idx"; }

struct TarWriter::State {
  explicit State(const Path& path) : file(File::create(path)) {}

  void check(bool succeeded) const {
    if (!succeeded) fail("cannot write {}: {}", file.path().string(), reason_of(tar.get()));
  }

  /// The library writes to `pending`, so that no exception has to pass through it.
  static la_ssize_t collect(archive* /*tar*/, void* state, const void* bytes, size_t size) {
    static_cast<State*>(state)->pending.append(static_cast<const char*>(bytes), size);
    return static_cast<la_ssize_t>(size);
  }

  void flush() {
    file.write(pending);
    written += pending.size();
    pending.clear();
  }

  File file;
  std::string pending;
  uint64_t written = 0;
  std::vector<uint64_t> offsets{0};
  Archive tar{archive_write_new(), archive_write_free};
};

TarWriter::TarWriter(const Path& path) : state_(std::make_unique<State>(path)) {
  archive* tar = state_->tar.get();
  archive_write_set_format_pax_restricted(tar);
  archive_write_set_bytes_per_block(tar, 0);
  state_->check(archive_write_open(tar, state_.get(), nullptr, State::collect, nullptr) ==
                ARCHIVE_OK);
}

TarWriter::~TarWriter() = default;

void TarWriter::add(const TarSample& sample) {
  archive* tar = state_->tar.get();
  for (const auto& [extension, contents] : sample.members) {
    const std::unique_ptr<archive_entry, void (*)(archive_entry*)> entry(archive_entry_new(),
                                                                         archive_entry_free);
    archive_entry_set_pathname(entry.get(), (sample.name + "." + extension).c_str());
    archive_entry_set_mode(entry.get(), AE_IFREG | 0644);
    archive_entry_set_size(entry.get(), std::ssize(contents));
    state_->check(archive_write_header(tar, entry.get()) == ARCHIVE_OK &&
                  archive_write_data(tar, contents.data(), contents.size()) ==
                      std::ssize(contents) &&
                  archive_write_finish_entry(tar) == ARCHIVE_OK);
  }
  state_->flush();
  state_->offsets.push_back(state_->written);
}

void TarWriter::finish() {
  state_->check(archive_write_close(state_->tar.get()) == ARCHIVE_OK);
  state_->flush();
  state_->file.sync();
  File index = File::create(tar_index_path(state_->file.path()));
  index.write(std::as_bytes(std::span(state_->offsets)));
  index.sync();
}

int64_t TarWriter::samples() const { return std::ssize(state_->offsets) - 1; }
int64_t TarWriter::bytes() const { return static_cast<int64_t>(state_->written); }

}  // namespace bevatron
