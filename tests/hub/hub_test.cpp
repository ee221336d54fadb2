#include <gtest/gtest.h>

#include "hub/name.h"
#include "hub/settings.h"
#include "support/files.h"
#include "support/messages.h"

namespace bevatron::test {
namespace {

TEST(HubNames, AreThoseThatTheHubTakes) {
  const auto name = hub::parse_name("Qwen/Qwen2.5-0.5B_x@refs/pr/1");
  ASSERT_TRUE(name);
  EXPECT_EQ(name->repository, "Qwen/Qwen2.5-0.5B_x");
  EXPECT_EQ(name->revision, "refs/pr/1");
  EXPECT_EQ(hub::parse_name("a/b").value().revision, "main");
  EXPECT_TRUE(hub::parse_name("gpt2@main"));
  for (const char* text :
       {"", "gpt2", "/a", "a/", "a/b/c", "./a", "../a", "a/..", "a/b--c", "a/b c", "a/-b", "a/b.",
        "~/a", "a/b@", "a/b@../c", "a/b@/c", "a/b@c?d", "@main"}) {
    EXPECT_FALSE(hub::parse_name(text)) << text;
  }
}

TEST(HubNames, GiveWayToPaths) {
  EXPECT_TRUE(hub::name_unless_path("acme/tiny"));
  EXPECT_TRUE(hub::name_unless_path("acme/tiny", "acme-tuned/tiny"));
  EXPECT_TRUE(hub::name_unless_path("acme/tiny", "/elsewhere/acme/tuned"));
  EXPECT_TRUE(hub::name_unless_path("models/tiny@main"));
  for (const Path& output : {Path("acme/tiny"), Path("./acme/other/"), absolute(Path("acme/b"))}) {
    EXPECT_FALSE(hub::name_unless_path("acme/tiny", output)) << output;
  }
  EXPECT_FALSE(hub::name_unless_path("acme/tiny@2", "acme/tiny@2"));
  for (const char* text : {"models/tiny", "acme/tokenizer.model", "acme/iter_0000010"}) {
    EXPECT_FALSE(hub::name_unless_path(text)) << text;
  }
}

TEST(HubSettings, FindTheCacheWhereHuggingFaceHubDoes) {
  Environment environment{{"HOME", "/nonexistent"}, {"DISK", "/d"}};
  const auto cache_with = [&](const char* name, const char* value) {
    environment[name] = value;
    return hub::read_settings(environment).cache;
  };
  EXPECT_EQ(cache_with("HF_HOME", ""), "/nonexistent/.cache/huggingface/hub");
  EXPECT_EQ(cache_with("XDG_CACHE_HOME", "/x"), "/x/huggingface/hub");
  EXPECT_EQ(cache_with("HF_HOME", "~/hf"), "/nonexistent/hf/hub");
  EXPECT_EQ(cache_with("HUGGINGFACE_HUB_CACHE", "$DISK/old"), "/d/old");
  EXPECT_EQ(cache_with("HF_HUB_CACHE", "${DISK}2/$UNSET/$"), "/d2/$UNSET/$");
}

TEST(HubSettings, TakeATokenAndNothingMore) {
  const TempFolder home;
  Environment environment{{"HF_HOME", home.path()}};
  home.write("token",
             "\xEF\xBB\xBF"
             "first\r\n");
  EXPECT_EQ(hub::read_settings(environment).token, "first");
  environment["HF_TOKEN"] = "second\nHost: other";
  EXPECT_EQ(error_of([&] { hub::read_settings(environment); }),
            "HF_TOKEN holds more than a token; put only the token there");
}

}  // namespace
}  // namespace bevatron::test
