#include "data/io/file_digest.h"

#include <gtest/gtest.h>

#include "support/files.h"

namespace bevatron {
namespace {

TEST(FileDigest, SeesEveryByteOfASmallFileAndEveryLongStretchOfALargeOne) {
  const test::TempFolder folder;
  const auto digest_with = [&](size_t size, size_t first, size_t changed) {
    const Path file =
        folder.write("file", std::string(size, 'a').replace(first, changed, changed, 'b'));
    return size % 2 == 0 ? file_digest(file) : file_digest(file, size - 1);
  };
  constexpr size_t kSmall = 26 << 20;
  EXPECT_NE(digest_with(kSmall, 13'234'567, 1), digest_with(kSmall, 0, 0));
  EXPECT_EQ(contents_digest(MappedFile(folder / "file").bytes()), file_digest(folder / "file"));

  constexpr size_t kLarge = kSmall + 1;
  const uint64_t plain = digest_with(kLarge, 0, 0);
  EXPECT_NE(digest_with(kLarge + 1, 0, 0), plain);
  EXPECT_NE(digest_with(kLarge, 0, 1), plain);
  EXPECT_NE(digest_with(kLarge, kLarge - 1, 1), plain);
  EXPECT_NE(digest_with(kLarge, 1'234'567, kLarge / 2047), plain);
}

}  // namespace
}  // namespace bevatron
