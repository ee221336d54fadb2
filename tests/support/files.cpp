#include "support/files.h"

#include <cstdlib>

#include "base/error.h"

namespace bevatron::test {
namespace {

/// A missing path may pass for a name on the hub, and no test is to ask the hub or the user's
/// cache.
class WithoutTheHub : public ::testing::Environment {
  void SetUp() override {
    ::setenv("HF_HUB_OFFLINE", "1", 1);
    ::setenv("HF_HUB_CACHE", "/nonexistent", 1);
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): gtest_main has no other hook.
const auto* const without_the_hub = ::testing::AddGlobalTestEnvironment(new WithoutTheHub);

}  // namespace

TempFolder::TempFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "bevatron-test-XXXXXX";
  require(::mkdtemp(pattern.data()) != nullptr, "no temporary folder");
  path_ = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Path TempFolder::write(const Path& name, std::string_view contents) const {
  Path file = path_ / name;
  create_folder(file.parent_path());
  File::create(file).write(contents);
  return file;
}

std::string contents_of(const Path& file) { return read_file(file, int64_t{1} << 32); }

Path source_path(const Path& relative) { return Path(BEVATRON_SOURCE_DIR) / relative; }

Path shared_path(const Path& relative) { return source_path("../shared") / relative; }

bool lacks_shared() {
  if (std::filesystem::exists(shared_path("reference"))) return false;
  if (std::getenv("CI") != nullptr) fail("CI needs the reference values in ../shared");
  return true;
}

Path executable_path() { return BEVATRON_EXECUTABLE; }

}  // namespace bevatron::test
