#include "hub/network_plugin.h"

#include <curl/curl.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <exception>
#include <memory>
#include <stdexcept>

namespace bevatron::hub {
namespace {

template <class T, auto Free>
using Owned = std::unique_ptr<T, decltype([](T* owned) { Free(owned); })>;

std::string lowered(std::string text) {
  std::ranges::transform(text, text.begin(), [](uint8_t letter) { return std::tolower(letter); });
  return text;
}

struct Exchange {
  CURL* handle;
  const HttpRequest& request;
  HttpReply reply;
  std::exception_ptr thrown;  ///< No exception may pass through libcurl.
  bool dropped_body = false;

  void read_status() {
    long status = 0;
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
    reply.status = static_cast<int>(status);
  }
};

size_t take_header(char* data, size_t /*one*/, size_t size, void* context) {
  const std::string_view line(data, size);
  const size_t colon = line.find(':');
  const size_t start = line.find_first_not_of(" \t\r\n", colon + 1);
  if (colon == line.npos || start == line.npos) return size;
  static_cast<Exchange*>(context)->reply.headers[lowered(std::string(line.substr(0, colon)))] =
      line.substr(start, line.find_last_not_of(" \t\r\n") + 1 - start);
  return size;
}

size_t take_body(char* data, size_t /*one*/, size_t size, void* context) {
  Exchange& exchange = *static_cast<Exchange*>(context);
  exchange.read_status();
  if (exchange.reply.status / 100 == 3) return size;
  exchange.dropped_body = exchange.reply.status / 100 != 2;
  if (exchange.dropped_body) return 0;
  try {
    exchange.request.on_body(exchange.reply, {data, size});
  } catch (...) {
    exchange.thrown = std::current_exception();
    return 0;
  }
  return size;
}

class CurlNetwork final : public Network {
 public:
  CurlNetwork() : handle_(curl_easy_init()) {
    if (!handle_) throw std::runtime_error("libcurl cannot start");
  }

  HttpReply send(const HttpRequest& request) override {
    Owned<curl_slist, curl_slist_free_all> headers;
    for (const std::string& header : request.headers) {
      headers.reset(curl_slist_append(headers.release(), header.c_str()));
    }
    Exchange exchange{handle_.get(), request};
    curl_easy_reset(handle_.get());  // This keeps the connections.
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_NOBODY, request.on_body ? 0L : 1L);
    set(CURLOPT_HTTPHEADER, headers.get());
    set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    set(CURLOPT_CONNECTTIMEOUT, static_cast<long>(request.silence_seconds));
    set(CURLOPT_LOW_SPEED_TIME, static_cast<long>(request.silence_seconds));
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_BUFFERSIZE, long{CURL_MAX_READ_SIZE});
    set(CURLOPT_HEADERFUNCTION, take_header);
    set(CURLOPT_HEADERDATA, &exchange);
    set(CURLOPT_WRITEFUNCTION, take_body);
    set(CURLOPT_WRITEDATA, &exchange);
    set_if_given(CURLOPT_CAINFO, request.certificate_file);
    set_if_given(CURLOPT_CAPATH, request.certificate_folder);
    set_if_given(CURLOPT_PROXY, request.proxy);

    const CURLcode code = curl_easy_perform(handle_.get());
    if (exchange.thrown) std::rethrow_exception(exchange.thrown);
    exchange.read_status();
    HttpReply& reply = exchange.reply;
    if (code != CURLE_OK && !exchange.dropped_body) reply.failure = curl_easy_strerror(code);
    const char* redirect = nullptr;
    curl_easy_getinfo(handle_.get(), CURLINFO_REDIRECT_URL, &redirect);
    if (redirect != nullptr) reply.redirect = redirect;
    curl_off_t retry_after = 0;
    curl_easy_getinfo(handle_.get(), CURLINFO_RETRY_AFTER, &retry_after);
    reply.retry_after = retry_after;
    return reply;
  }

  std::string origin_of(const std::string& url) const override {
    const Owned<CURLU, curl_url_cleanup> parsed(curl_url());
    if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return {};
    const auto part = [&](CURLUPart which) {
      char* text = nullptr;
      curl_url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT);
      const Owned<char, curl_free> owned(text);
      return lowered(text != nullptr ? text : "");
    };
    return part(CURLUPART_SCHEME) + "://" + part(CURLUPART_HOST) + ":" + part(CURLUPART_PORT);
  }

  std::string digest(const char* algorithm, std::string_view prefix,
                     std::span<const std::byte> bytes) const override {
    const Owned<EVP_MD_CTX, EVP_MD_CTX_free> state(EVP_MD_CTX_new());
    std::array<uint8_t, EVP_MAX_MD_SIZE> sum{};
    unsigned size = 0;
    if (EVP_DigestInit(state.get(), EVP_get_digestbyname(algorithm)) != 1 ||
        EVP_DigestUpdate(state.get(), prefix.data(), prefix.size()) != 1 ||
        EVP_DigestUpdate(state.get(), bytes.data(), bytes.size()) != 1 ||
        EVP_DigestFinal(state.get(), sum.data(), &size) != 1) {
      throw std::runtime_error(std::string("OpenSSL cannot compute ") + algorithm);
    }
    constexpr std::string_view kDigits = "0123456789abcdef";
    std::string text;
    for (const uint8_t byte : std::span(sum).first(size)) {
      text += {kDigits[byte / 16], kDigits[byte % 16]};
    }
    return text;
  }

 private:
  template <class Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(handle_.get(), option, value);
  }

  void set_if_given(CURLoption option, const std::string& text) {
    if (!text.empty()) set(option, text.c_str());
  }

  Owned<CURL, curl_easy_cleanup> handle_;
};

}  // namespace

Network* bevatron_make_network() { return new CurlNetwork; }

}  // namespace bevatron::hub
