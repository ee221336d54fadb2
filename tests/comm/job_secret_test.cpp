#include "comm/placement/job_secret.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <set>
#include <thread>

#include "support/files.h"
#include "support/messages.h"

namespace bevatron {
namespace {

using std::filesystem::perms;
using test::error_of;
using test::mentions;

std::string mark_of(const Environment& environment) {
  return find_job_secret(environment).sign({"mark"});
}

TEST(JobSecret, RanksThatRaceToMakeItGetTheSamePrivateOne) {
  const test::TempFolder home;
  std::vector<std::string> marks(16);
  {
    std::vector<std::jthread> ranks;
    ranks.reserve(marks.size());
    for (std::string& mark : marks) {
      ranks.emplace_back([&] { mark = mark_of({{"HOME", home.path()}}); });
    }
  }
  EXPECT_EQ(std::set(marks.begin(), marks.end()).size(), 1);
  const Path file = home / ".bevatron/job-secret";
  EXPECT_EQ(std::filesystem::status(file).permissions(), perms::owner_read | perms::owner_write);
  const std::filesystem::directory_iterator files(file.parent_path());
  EXPECT_EQ(std::distance(begin(files), end(files)), 1);

  const test::TempFolder other;
  EXPECT_NE(mark_of({{"HOME", other.path()}}), marks[0]);
  EXPECT_EQ(mark_of({{"HOME", other.path()}, {kSecretVariable, test::contents_of(file)}}),
            marks[0]);
}

TEST(JobSecret, RefusesOneThatOthersCouldReadOrGuess) {
  const std::string weak = error_of([] { mark_of({{kSecretVariable, "hunter2"}}); });
  EXPECT_TRUE(mentions(weak, {kSecretVariable, "7 characters", "at least 16"}));
  EXPECT_EQ(weak.find("hunter2"), std::string::npos);

  const test::TempFolder home;
  const Path file = find_job_secret({{"HOME", home.path()}}).origin();
  const auto refusal = [&] { return error_of([&] { mark_of({{"HOME", home.path()}}); }); };
  std::filesystem::resize_file(file, 0);
  EXPECT_TRUE(mentions(refusal(), {file.string(), "0 characters", "remove it"}));
  std::filesystem::permissions(file, perms::others_read, std::filesystem::perm_options::add);
  EXPECT_TRUE(mentions(refusal(), {file.string(), "mode 604", "Remove it"}));
}

TEST(JobSecret, WithoutAHomeItStaysInAPrivateTemporaryFolder) {
  const test::TempFolder temporary;
  const Environment homeless{{"HOME", temporary / "absent"}, {"TMPDIR", temporary.path()}};
  const std::string mark = mark_of(homeless);
  EXPECT_EQ(mark_of(homeless), mark);
  std::filesystem::permissions(temporary / fmt::format("bevatron-{}", geteuid()), perms::all);
  EXPECT_TRUE(mentions(error_of([&] { mark_of(homeless); }), {"privately", kSecretVariable}));
}

TEST(JobSecret, ContainersGetOneForTheirAllocationAlone) {
  const test::TempFolder home;
  const auto lent = [&](const char* allocation, const char* given = "") {
    Environment environment{
        {"HOME", home.path()}, {"SLURM_JOB_ID", allocation}, {kSecretVariable, given}};
    lend_secret_to_containers(environment);
    return environment[kSecretVariable];
  };
  const std::string first = lent("7");
  EXPECT_EQ(lent("7"), first);
  EXPECT_NE(lent("8"), first);
  EXPECT_NE(mark_of({{kSecretVariable, first}}), mark_of({{"HOME", home.path()}}));
  EXPECT_EQ(lent("7", "the user's own secret"), "the user's own secret");
}

}  // namespace
}  // namespace bevatron
