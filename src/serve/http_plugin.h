#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

// cpp-httplib brings OpenSSL and Brotli with it. So it lives in a plug-in that only `serve` opens,
// and this is all that the two sides share.

namespace bevatron::serve {

inline constexpr const char* kHttpPlugin = "libbevatron_http.so";

struct HttpHead {
  std::string method;
  std::string path;
  /// By their names in lower case. The values of a repeated one are joined with commas.
  std::map<std::string, std::string> headers;

  std::optional<std::string> header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? std::nullopt : std::optional(found->second);
  }
};

struct HttpAnswer {
  int status = 200;
  std::string body;  ///< JSON.
  /// In place of a body: waits for the next server-sent events, and gives none at the end.
  std::function<std::string()> events;
};

/// Is called on many threads at once.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  /// Nothing for a POST whose body is wanted. No byte of any other body is kept.
  virtual std::optional<HttpAnswer> answer_head(const HttpHead& head) = 0;
  /// `client_left` lasts as long as the answer.
  virtual HttpAnswer answer(const HttpHead& head, std::string body,
                            std::function<bool()> client_left) = 0;
  /// For a fault of the exchange itself: 400, 408, 413, 429, 431 and the like.
  virtual HttpAnswer refusal(int status) = 0;
};

struct HttpLimits {
  static constexpr int64_t kHeadBytes = 32 << 10;
  /// For the whole head, for the whole body, and for a client to take any of the answer.
  static constexpr int kHeadSeconds = 10;
  static constexpr int kBodySeconds = 60;
  static constexpr int kWriteSeconds = 30;

  int64_t body_bytes = 0;
  int64_t connections = 0;  ///< Further ones wait in the system's queue.

  /// Of the bodies of all requests that are being sent or answered.
  int64_t all_bodies_bytes() const { return std::max(16 * body_bytes, int64_t{128} << 20); }
};

/// Each connection has a thread, and carries one request.
class HttpListener {
 public:
  /// Ends all connections, and waits for the handler's calls to return.
  virtual ~HttpListener() = default;

  /// Gives the port, which the system chooses for 0; or -1, with errno set where it knows why.
  virtual int bind(const std::string& address, int port) = 0;
  /// Returns at once. `handler` must outlive this.
  virtual void start(HttpHandler& handler, const HttpLimits& limits) = 0;
};

/// The caller owns it.
extern "C" HttpListener* bevatron_make_http_listener();

}  // namespace bevatron::serve
