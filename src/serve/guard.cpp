#include "serve/guard.h"

#include <arpa/inet.h>
#include <sodium.h>

#include <array>
#include <charconv>

#include "base/numbers.h"
#include "base/text.h"
#include "data/rows/file_names.h"
#include "data/tokenizers/spelling.h"
#include "serve/api_error.h"

namespace bevatron::serve {
namespace {

/// Of a Host header. The port says nothing, since a tunnel may have another.
std::string_view without_port(std::string_view host) {
  const size_t colon = host.rfind(':');
  if (colon != host.npos && host.find_first_not_of("0123456789", colon + 1) == host.npos)
    host = host.substr(0, colon);
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

/// By their digests, so that the time tells neither how much is right nor how long the key is.
bool is_same_secret(std::string_view a, std::string_view b) {
  const auto digest = [](std::string_view text) {
    std::array<unsigned char, crypto_hash_sha256_BYTES> bytes{};
    crypto_hash_sha256(bytes.data(), reinterpret_cast<const unsigned char*>(text.data()),
                       text.size());
    return bytes;
  };
  return sodium_memcmp(digest(a).data(), digest(b).data(), crypto_hash_sha256_BYTES) == 0;
}

}  // namespace

bool is_loopback(std::string_view host) {
  const std::string name = lowered(std::string(host));
  if (name.find('\0') != name.npos) return false;
  in_addr four{};
  in6_addr six{};
  if (::inet_pton(AF_INET, name.c_str(), &four) == 1) return ntohl(four.s_addr) >> 24 == 127;
  if (::inet_pton(AF_INET6, name.c_str(), &six) == 1) return IN6_IS_ADDR_LOOPBACK(&six);
  return name == "localhost";
}

void check_caller(const HttpHead& head, const std::string& api_key) {
  const std::string host = head.header("host").value_or("");
  // A page whose own name has been pointed at this machine passes for its own site, and only that
  // name gives it away. It has no key, so with one any name will do.
  if (api_key.empty() && !is_loopback(without_port(host))) {
    throw ApiError(403, fmt::format("the Host header is {}; use localhost or 127.0.0.1, or start "
                                    "the server with a key",
                                    excerpt(host)));
  }
  const std::string site = head.header("sec-fetch-site").value_or("none");
  if (head.header("origin").value_or("http://" + host) != "http://" + host ||
      (site != "none" && site != "same-origin")) {
    throw ApiError(403, "this server takes no request from another site's page");
  }
  if (api_key.empty()) return;
  constexpr std::string_view kScheme = "bearer ";
  const std::string given = head.header("authorization").value_or("");
  if (lowered(given.substr(0, kScheme.size())) != kScheme ||
      !is_same_secret(trimmed(std::string_view(given).substr(kScheme.size())), api_key)) {
    throw ApiError(401, "the key is missing or wrong; send it as 'Authorization: Bearer KEY'", {},
                   "invalid_api_key");
  }
}

void check_body(const HttpHead& head, int64_t max_bytes) {
  // A page can send the other types to any site without asking.
  const std::string type = lowered(head.header("content-type").value_or(""));
  if (trimmed(std::string_view(type).substr(0, type.find(';'))) != "application/json") {
    throw ApiError(415,
                   fmt::format("the Content-Type is {}; send application/json", excerpt(type)));
  }
  if (head.header("content-encoding").value_or("identity") != "identity") {
    throw ApiError(415, "the body has a Content-Encoding; send it without compression");
  }
  const auto length = head.header("content-length");
  if (const auto coding = head.header("transfer-encoding")) {
    if (lowered(*coding) == "chunked" && !length) return;
    throw ApiError(400, "send either a Content-Length or 'Transfer-Encoding: chunked'");
  }
  if (!length) throw ApiError(411, "the request has no Content-Length; add it");
  if (length->empty() || length->find_first_not_of("0123456789") != length->npos) {
    throw ApiError(400, fmt::format("the Content-Length {} is no number", excerpt(*length)));
  }
  int64_t bytes = INT64_MAX;  // It stays so if the number is too large.
  std::from_chars(length->data(), length->data() + length->size(), bytes);
  if (bytes > max_bytes) refuse_large_body(max_bytes);
}

void refuse_large_body(int64_t max_bytes) {
  throw ApiError(413, fmt::format("the body is larger than {}; send less, or start the server with "
                                  "a higher --max-body-mb",
                                  format_bytes(static_cast<double>(max_bytes))));
}

}  // namespace bevatron::serve
