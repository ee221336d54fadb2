#include "serve/guard.h"

#include <gtest/gtest.h>

#include "serve/api_error.h"

namespace bevatron::serve {
namespace {

using Headers = std::map<std::string, std::string>;

int status_of(const std::function<void()>& check) {
  try {
    check();
  } catch (const ApiError& error) {
    return error.status();
  }
  return 200;
}

int caller_status(Headers headers, const std::string& key = "") {
  return status_of([&] { check_caller({"POST", "/", std::move(headers)}, key); });
}

int body_status(Headers headers) {
  headers.emplace("content-type", "Application/JSON ; charset=utf-8");
  return status_of([&] { check_body({"POST", "/", headers}, 100); });
}

TEST(Guard, KnowsLoopbackWithoutAskingAnyone) {
  for (const char* host : {"localhost", "LocalHost", "127.0.0.1", "127.3.2.1", "::1"})
    EXPECT_TRUE(is_loopback(host)) << host;
  for (const char* host : {"", "0.0.0.0", "::", "192.0.2.1", "127.0.0.1.example",
                           "localhost.example", "127.1", "::ffff:192.0.2.1"})
    EXPECT_FALSE(is_loopback(host)) << host;
}

TEST(Guard, RefusesAnotherSitesPage) {
  for (const char* host : {"localhost", "localhost:9", "127.0.0.1:8000", "[::1]:8000", "[::1]"})
    EXPECT_EQ(caller_status({{"host", host}}), 200) << host;
  for (const char* host :
       {"site.example:8000", "localhost:80@site.example", "localhost, localhost"})
    EXPECT_EQ(caller_status({{"host", host}}), 403) << host;
  EXPECT_EQ(caller_status({}), 403);
  for (const char* origin : {"null", "https://site.example", "http://localhost:3000"})
    EXPECT_EQ(caller_status({{"host", "localhost:8000"}, {"origin", origin}}), 403) << origin;
  EXPECT_EQ(caller_status({{"host", "localhost"}, {"sec-fetch-site", "cross-site"}}), 403);
}

TEST(Guard, WantsTheWholeKeyAndThenTakesAnyHost) {
  const auto with = [](const char* value) {
    return caller_status({{"host", "gpu.example"}, {"authorization", value}}, "secret");
  };
  EXPECT_EQ(with("Bearer secret"), 200);
  EXPECT_EQ(with("bearer secret"), 200);
  for (const char* value : {"", "Bearer", "Bearer ", "Bearer secre", "Bearer secrets", "secret"})
    EXPECT_EQ(with(value), 401) << value;
  EXPECT_EQ(caller_status({{"host", "localhost"}}, "secret"), 401);
}

TEST(Guard, TakesOnlyPlainJsonOfAKnownLength) {
  EXPECT_EQ(body_status({{"content-length", "100"}}), 200);
  EXPECT_EQ(body_status({{"transfer-encoding", "chunked"}}), 200);
  EXPECT_EQ(body_status({{"content-length", "101"}}), 413);
  EXPECT_EQ(body_status({{"content-length", std::string(30, '9')}}), 413);
  EXPECT_EQ(body_status({{"content-length", "-1"}}), 400);
  EXPECT_EQ(body_status({{"content-length", "1"}, {"transfer-encoding", "chunked"}}), 400);
  EXPECT_EQ(body_status({}), 411);
  EXPECT_EQ(body_status({{"content-length", "1"}, {"content-encoding", "gzip"}}), 415);
  for (const char* type : {"text/plain", "text/plain; application/json", "multipart/form-data"})
    EXPECT_EQ(body_status({{"content-length", "1"}, {"content-type", type}}), 415) << type;
}

}  // namespace
}  // namespace bevatron::serve
