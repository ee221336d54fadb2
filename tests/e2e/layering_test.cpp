#include <gtest/gtest.h>

#include <algorithm>
#include <iterator>
#include <sstream>

#include "support/files.h"

namespace bevatron::test {
namespace {

/// The folders of src/ from the bottom up, as the build lists them.
std::vector<std::string> layers() {
  const std::string text = contents_of(source_path("CMakeLists.txt"));
  const size_t start = text.find('\n', text.find("set(BEVATRON_LAYERS"));
  std::istringstream words(text.substr(start, text.find(')', start) - start));
  return {std::istream_iterator<std::string>(words), {}};
}

TEST(Layering, EachFolderIncludesOnlyThoseBelowIt) {
  const std::vector<std::string> order = layers();
  const auto level = [&](const std::string& layer) {
    return std::find(order.begin(), order.end(), layer) - order.begin();
  };
  int includes = 0;
  for (const std::string& layer : order) {
    for (const auto& file :
         std::filesystem::recursive_directory_iterator(source_path("src") / layer)) {
      if (!file.is_regular_file()) continue;
      std::istringstream lines(contents_of(file));
      for (std::string line; std::getline(lines, line);) {
        if (!line.starts_with("#include \"")) continue;
        ++includes;
        const std::string header = line.substr(line.find('"') + 1);
        const std::string used = header.substr(0, header.find('/'));
        SCOPED_TRACE(file.path().string() + ": " + line);
        EXPECT_LE(level(used), level(layer));
        if (layer == "data") EXPECT_TRUE(used == "base" || used == "tensor" || used == "data");
        // Only the flags choose a backend, and --version describes it.
        if (layer != "backend" && layer != "config" && layer != "cli")
          EXPECT_FALSE(header.starts_with("backend/cpu/"));
      }
    }
  }
  EXPECT_GT(includes, 100);
}

}  // namespace
}  // namespace bevatron::test
