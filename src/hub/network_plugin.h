#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// libcurl brings some thirty libraries with it. So it lives in a plug-in that only a run which asks
// the hub opens, and this is all that the two sides share.

namespace bevatron::hub {

inline constexpr const char* kNetworkPlugin = "libbevatron_network.so";

struct HttpReply {
  int status = 0;                              ///< 0 if no answer came.
  std::map<std::string, std::string> headers;  ///< By their names in lower case.
  std::string redirect;                        ///< A whole URL.
  int64_t retry_after = 0;                     ///< In seconds.
  std::string failure;                         ///< Why the exchange broke off, if it did.

  std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;
  /// Is given the body of a successful reply, and may throw. Without it the request is a HEAD.
  std::function<void(const HttpReply& reply, std::string_view bytes)> on_body;
  int64_t silence_seconds = 10;  ///< How long the server may send nothing.
  /// Where these are empty, libcurl follows the system's certificates and the proxy variables.
  std::string certificate_file;
  std::string certificate_folder;
  std::string proxy;
};

class Network {
 public:
  virtual ~Network() = default;

  /// One exchange, by HTTP or HTTPS. It follows no redirect.
  virtual HttpReply send(const HttpRequest& request) = 0;
  /// "SCHEME://HOST:PORT", or empty for what is no URL.
  virtual std::string origin_of(const std::string& url) const = 0;
  /// The "sha1" or "sha256" of `prefix` and `bytes`, in hexadecimal.
  virtual std::string digest(const char* algorithm, std::string_view prefix,
                             std::span<const std::byte> bytes) const = 0;
};

/// The caller owns it.
extern "C" Network* bevatron_make_network();

}  // namespace bevatron::hub
