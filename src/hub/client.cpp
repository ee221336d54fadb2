#include "hub/client.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <thread>

#include "base/numbers.h"
#include "base/shared_library.h"
#include "checkpoint/json_fields.h"

namespace bevatron::hub {
namespace {

constexpr int kAttempts = 5;
constexpr int kMaxRedirects = 10;
constexpr double kFirstWaitSeconds = 0.25;
/// The hub counts requests over five minutes.
constexpr double kLongestWaitSeconds = 600;
constexpr size_t kMaxListingBytes = size_t{32} << 20;

/// The number that `text` begins with, or -1.
int64_t leading_number(std::string_view text) {
  int64_t number = -1;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

int64_t number_after(std::string_view mark, std::string_view text) {
  const size_t at = text.find(mark);
  return at == text.npos ? -1 : leading_number(text.substr(at + mark.size()));
}

bool is_web_origin(std::string_view origin) {
  return origin.starts_with("https://") || origin.starts_with("http://");
}

bool may_pass(const HttpReply& reply) {
  return reply.status < 400 || reply.status == 408 || reply.status == 429 || reply.status >= 500;
}

int64_t requested_wait(const HttpReply& reply) {
  const bool is_limited = reply.status == 429 && reply.retry_after <= 0;
  return is_limited ? number_after(";t=", reply.header("ratelimit")) : reply.retry_after;
}

std::string bare_etag(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

}  // namespace

Client::Client(const Settings& settings, Name name, const Log& log)
    : settings_(settings),
      name_(std::move(name)),
      log_(log),
      network_(BEVATRON_SYMBOL(SharedLibrary{kNetworkPlugin}, bevatron_make_network)()),
      origin_(network_->origin_of(settings.endpoint)),
      shown_origin_(origin_.ends_with(":443") ? origin_.substr(0, origin_.rfind(':')) : origin_) {
  if (!is_web_origin(origin_)) fail("HF_ENDPOINT must be a URL that begins with http(s)://");
}

Listing Client::list(bool patient) {
  std::string url = fmt::format("{}/api/models/{}/revision/", settings_.endpoint, name_.repository);
  for (const char letter : name_.revision) url += letter == '/' ? "%2F" : std::string(1, letter);
  std::string text;
  const auto append = [&](const HttpReply&, std::string_view bytes) {
    if (text.size() > kMaxListingBytes) fail("the list of files from {} is endless", shown_origin_);
    text += bytes;
  };
  for (int attempts_left = patient ? kAttempts : 1;; text.clear()) {
    const HttpReply reply =
        follow({.url = url, .on_body = append, .silence_seconds = settings_.answer_seconds});
    // A machine without a network should learn that at once.
    if (reply.status == 0) attempts_left = std::min(attempts_left, 2);
    if (succeeded(reply, name_.repository, attempts_left)) break;
  }
  const JsonField answer = JsonField::parse(text, "the answer of " + shown_origin_);
  Listing listing{answer["sha"].as<std::string>()};
  if (!is_commit(listing.commit)) answer["sha"].refuse("it must be the hash of a commit");
  if (is_commit(name_.revision) && listing.commit != name_.revision) {
    answer["sha"].refuse("the commit asked for is " + name_.revision);
  }
  for (const JsonField& sibling : answer["siblings"].items()) {
    auto path = sibling["rfilename"].as<std::string>();
    if (is_plain_path(path)) listing.files.insert(std::move(path));
  }
  return listing;
}

RemoteFile Client::examine(const std::string& commit, const std::string& path) {
  // The hub describes a large file as it redirects to the store, whose own etag is another.
  std::string etag;
  std::string size;
  const auto note = [&](const HttpReply& reply) {
    if (etag.empty()) etag = reply.header("x-linked-etag");
    if (etag.empty()) etag = reply.header("etag");
    if (size.empty()) size = reply.header("x-linked-size");
    if (size.empty() && reply.redirect.empty()) size = reply.header("content-length");
    return !etag.empty() && !size.empty();
  };
  const HttpRequest request{.url = url_of(commit, path),
                            .silence_seconds = settings_.answer_seconds};
  for (int attempts_left = kAttempts; !succeeded(follow(request, note), path, attempts_left);) {
  }
  RemoteFile file{path, bare_etag(etag), leading_number(size)};
  if (!is_plain_path(file.etag) || file.etag.find('/') != file.etag.npos || file.size < 0) {
    fail("{} gives no usable etag and size for {}; check HF_ENDPOINT and any proxy", shown_origin_,
         path);
  }
  return file;
}

void Client::download(const std::string& commit, const RemoteFile& file, const Path& partial,
                      const std::function<void(int64_t)>& on_progress) {
  // The first time, the fault may lie in what an earlier run left.
  for (int attempt = 0; attempt < 2; ++attempt) {
    fetch_rest(commit, file, partial, on_progress);
    if (is_intact(file, partial)) return;
    std::filesystem::remove(partial);
  }
  fail("{} came twice with another size or hash than {} states; check any proxy, or try later",
       file.path, shown_origin_);
}

std::string Client::url_of(const std::string& commit, const std::string& path) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, name_.repository, commit, path);
}

HttpReply Client::follow(HttpRequest request,
                         const std::function<bool(const HttpReply&)>& suffices) {
  request.certificate_file = settings_.certificate_file;
  request.certificate_folder = settings_.certificate_folder;
  request.headers.insert(request.headers.end(),
                         {"User-Agent: bevatron", "Accept-Encoding: identity"});
  bool shows_token = !settings_.token.empty();
  if (shows_token) request.headers.push_back("Authorization: Bearer " + settings_.token);
  std::string origin = origin_;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    request.proxy = origin.starts_with("http:") ? settings_.http_proxy : "";
    HttpReply reply = network_->send(request);
    if (!reply.failure.empty() || reply.status >= 400) return reply;
    if ((suffices && suffices(reply)) || reply.redirect.empty()) return reply;
    const std::string next = network_->origin_of(reply.redirect);
    if (!is_web_origin(next) || (origin.starts_with("https:") && !next.starts_with("https:"))) {
      fail("{} redirects to an unsafe kind of URL; check HF_ENDPOINT", origin);
    }
    if (shows_token && next != origin_) {
      request.headers.pop_back();
      shows_token = false;
    }
    request.url = reply.redirect;
    origin = next;
  }
  fail("{} redirects without end; check HF_ENDPOINT and any proxy", shown_origin_);
}

bool Client::succeeded(const HttpReply& reply, const std::string& subject,
                       int& attempts_left) const {
  if (reply.failure.empty() && reply.status < 400) return true;
  const double wait = std::max(kFirstWaitSeconds * (1 << (kAttempts - attempts_left)),
                               static_cast<double>(requested_wait(reply)));
  if (--attempts_left == 0 || !may_pass(reply) || wait > kLongestWaitSeconds) {
    explain(reply, subject);
  }
  log_.info("{}: {}; trying again in {:g} s", subject,
            reply.status >= 400 ? fmt::format("HTTP status {}", reply.status) : reply.failure,
            wait);
  std::this_thread::sleep_for(std::chrono::duration<double>(wait));
  return false;
}

// The server's own words are left out, since they might repeat the token.
void Client::explain(const HttpReply& reply, const std::string& subject) const {
  const std::string code = reply.header("x-error-code");
  const std::string access = settings_.token.empty()
                                 ? "set HF_TOKEN, or run `hf auth login`"
                                 : fmt::format("see that the token in {} is valid and may read it",
                                               settings_.token_source);
  const std::string status = fmt::format("(HTTP status {})", reply.status);
  if (reply.status == 0) {
    fail("{} cannot be reached ({}); check the network, the proxy and HF_ENDPOINT", shown_origin_,
         reply.failure);
  }
  if (reply.status < 400) {
    fail("{} keeps breaking off ({}); run the command again to go on from there", subject,
         reply.failure);
  }
  if (code == "RevisionNotFound") {
    fail<UnknownRevision>("{} has no branch, tag or commit {}; see {}/{} for those that it has",
                          name_.repository, name_.revision, shown_origin_, name_.repository);
  }
  if (code == "GatedRepo") {
    fail("it is gated {}; accept its terms at {}/{}, and {}", status, shown_origin_,
         name_.repository, access);
  }
  if (reply.status == 401 || reply.status == 403 || reply.status == 404) {
    fail("{} {} {} {}; check the spelling, and for a private or gated model {}", shown_origin_,
         reply.status == 404 ? "does not have" : "does not have or will not give", subject, status,
         access);
  }
  if (reply.status == 429) {
    const auto wait = static_cast<double>(requested_wait(reply));
    fail("{} has had too many requests {}; try again {}", shown_origin_, status,
         wait > 0 ? "in " + format_duration(wait) : "later");
  }
  fail("{} failed on {} {}; try again later", shown_origin_, subject, status);
}

void Client::fetch_rest(const std::string& commit, const RemoteFile& file, const Path& partial,
                        const std::function<void(int64_t)>& on_progress) {
  File copy = File::open_for_appending(partial);
  int64_t size = copy.size();
  int64_t furthest = size;
  for (int attempts_left = kAttempts; size < file.size;) {
    HttpRequest request{.url = url_of(commit, file.path),
                        .silence_seconds = settings_.download_seconds};
    if (size > 0) request.headers.push_back(fmt::format("Range: bytes={}-", size));
    bool has_begun = false;
    request.on_body = [&](const HttpReply& reply, std::string_view bytes) {
      if (!std::exchange(has_begun, true)) {  // A server may ignore the range.
        const int64_t start = number_after("bytes ", reply.header("content-range"));
        size = std::clamp<int64_t>(start, 0, size);
        std::filesystem::resize_file(partial, size);
      }
      if (size + std::ssize(bytes) > file.size) {
        fail("{} is longer than {} states; check any proxy, or try later", file.path,
             shown_origin_);
      }
      copy.write(bytes);
      on_progress(size += std::ssize(bytes));
    };
    HttpReply reply = follow(request);
    if (size == file.size) break;
    if (size > furthest) attempts_left = kAttempts;
    furthest = std::max(furthest, size);
    if (reply.failure.empty()) reply.failure = "Transferred a partial file";
    succeeded(reply, file.path, attempts_left);
  }
  copy.sync();
}

bool Client::is_intact(const RemoteFile& file, const Path& copy) const {
  const MappedFile contents(copy);
  if (std::ssize(contents.bytes()) != file.size) return false;
  if (is_hexadecimal(file.etag, 64)) {
    return network_->digest("sha256", "", contents.bytes()) == file.etag;
  }
  const std::string git_header = fmt::format("blob {}{}", file.size, '\0');
  return !is_hexadecimal(file.etag, 40) ||
         network_->digest("sha1", git_header, contents.bytes()) == file.etag;
}

}  // namespace bevatron::hub
