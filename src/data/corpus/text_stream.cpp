#include "data/corpus/text_stream.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <string_view>

#include "base/error.h"

namespace bevatron {
namespace {

using namespace std::string_view_literals;

constexpr int kBlockBytes = 1 << 18;

void refuse_other_formats(std::string_view start, const Path& path) {
  constexpr auto kFormats = std::to_array<std::array<std::string_view, 2>>({
      {"\x28\xB5\x2F\xFD", "compressed with zstd; pass <(zstd -dc FILE) instead"},
      {"\xFD\x37zXZ", "compressed with xz; pass <(xz -dc FILE) instead"},
      {"BZh91AY&SY", "compressed with bzip2; pass <(bzip2 -dc FILE) instead"},
      {"PK\x03\x04", "a zip archive; unpack it first"},
      {"PAR1\x15", "a Parquet file; export it as JSON Lines first"},
  });
  for (const auto& [signature, advice] : kFormats) {
    if (start.starts_with(signature)) fail("{} is {}", path.string(), advice);
  }
}

}  // namespace

TextStream::TextStream(const Path& path)
    : path_(path), file_(gzopen(path.c_str(), "rbe"), gzclose), decoder_(path.string()) {
  if (!file_) fail("cannot read {}: {}", path.string(), system_message(errno));
  gzbuffer(file_.get(), kBlockBytes / 2);
}

bool TextStream::read(std::string& text) {
  std::string block(kBlockBytes, 0);
  const int count = gzread(file_.get(), block.data(), kBlockBytes);
  const int system_code = errno;
  int code = Z_OK;
  gzerror(file_.get(), &code);
  if (code == Z_ERRNO) fail("cannot read {}: {}", path_.string(), system_message(system_code));
  if (code != Z_OK) {
    fail("{} is a gzip file that is {}; copy it again", path_.string(),
         code == Z_BUF_ERROR ? "cut short" : "damaged");
  }
  block.resize(count);
  if (is_first_) refuse_other_formats(block, path_);

  const size_t before = text.size();
  const bool is_last = count < kBlockBytes;
  decoder_.decode(block, is_last, text);
  if (is_first_ && text.find("\0\0"sv, before) < before + 512) {
    fail("{} holds binary data, not text or JSON Lines; is it the right file?", path_.string());
  }
  is_first_ = false;
  return !is_last;
}

int64_t TextStream::file_position() const { return std::max<int64_t>(gzoffset(file_.get()), 0); }

}  // namespace bevatron
