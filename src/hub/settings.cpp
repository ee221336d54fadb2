#include "hub/settings.h"

#include <pwd.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"
#include "base/text.h"
#include "comm/placement/variables.h"

namespace bevatron::hub {
namespace {

constexpr int kUsualSeconds = 10;
constexpr int kMostSeconds = 30'000;  // libcurl takes little more.
constexpr int64_t kMaxTokenBytes = 1 << 14;
/// The tarball's libcurl knows only Debian's place.
constexpr std::array kSystemCertificates{"/etc/ssl/certs/ca-certificates.crt",
                                         "/etc/pki/tls/certs/ca-bundle.crt",
                                         "/etc/ssl/ca-bundle.pem"};

class Variables {
 public:
  explicit Variables(const Environment& environment) : environment_(environment) {}

  /// The first that is set.
  std::string text(std::initializer_list<std::string_view> names, std::string fallback = "") const {
    for (const std::string_view name : names) {
      if (auto value = text_variable(environment_, name)) return *value;
    }
    return fallback;
  }

  bool is_on(std::string_view name) const {
    const std::string value = text({name});
    return std::ranges::any_of(std::array{"1", "on", "yes", "true"},
                               [&](auto yes) { return ::strcasecmp(value.c_str(), yes) == 0; });
  }

  int seconds(std::string_view name) const {
    const std::optional<Given> given = number_variable(environment_, name);
    return given && given->value > 0 ? std::min(given->value, kMostSeconds) : kUsualSeconds;
  }

  /// With "~", "$NAME" and "${NAME}" filled in.
  Path path(std::initializer_list<std::string_view> names, const Path& fallback) const {
    std::string value = text(names, fallback);
    if (value == "~" || value.starts_with("~/")) value.replace(0, 1, home());
    for (size_t at = 0; (at = value.find('$', at)) != value.npos;) {
      const size_t braces = value[at + 1] == '{' ? 1 : 0;
      const size_t start = at + 1 + braces;
      size_t end = start;
      while (std::isalnum(static_cast<uint8_t>(value[end])) != 0 || value[end] == '_') ++end;
      const std::string filling = text({value.substr(start, end - start)});
      if (!filling.empty()) value.replace(at, end + braces - at, filling);
      at += std::max<size_t>(filling.size(), 1);
    }
    return value;
  }

 private:
  std::string home() const {
    if (auto folder = text_variable(environment_, "HOME")) return *folder;
    const passwd* user = ::getpwuid(::getuid());
    return user != nullptr ? user->pw_dir : "~";
  }

  const Environment& environment_;
};

void read_token(Settings& settings, const Variables& variables, const Path& file) {
  std::string& token = settings.token;
  for (const char* name : {"HUGGING_FACE_HUB_TOKEN", "HF_TOKEN"}) {
    if (variables.text({name}).empty()) continue;
    token = variables.text({name});
    settings.token_source = name;
  }
  if (token.empty() && ::access(file.c_str(), R_OK) == 0) {
    token = read_text_file(file, kMaxTokenBytes, Unmarked::any_bytes);
    settings.token_source = file;
  }
  token.erase(token.find_last_not_of(" \t\r\n") + 1);
  token.erase(0, token.find_first_not_of(" \t\r\n"));
  if (!std::ranges::all_of(token, [](uint8_t letter) { return std::isgraph(letter) != 0; })) {
    fail("{} holds more than a token; put only the token there", settings.token_source);
  }
}

std::string system_certificates() {
  const auto found = std::ranges::find_if(
      kSystemCertificates, [](const char* file) { return ::access(file, R_OK) == 0; });
  return found != kSystemCertificates.end() ? *found : "";
}

}  // namespace

Settings read_settings(const Environment& environment) {
  const Variables variables(environment);
  const Path home =
      variables.path({"HF_HOME"}, variables.path({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  Settings settings{
      .endpoint = variables.text({"HF_ENDPOINT"}, "https://huggingface.co"),
      .cache = variables.path({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
      .answer_seconds = variables.seconds("HF_HUB_ETAG_TIMEOUT"),
      .download_seconds = variables.seconds("HF_HUB_DOWNLOAD_TIMEOUT"),
      .shows_progress = !variables.is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
      .links_files = !variables.is_on("HF_HUB_DISABLE_SYMLINKS"),
      .certificate_file = variables.text({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"},
                                         system_certificates()),
      .certificate_folder = variables.text({"SSL_CERT_DIR"}),
      .http_proxy = variables.text({"http_proxy", "HTTP_PROXY"})};
  settings.endpoint.erase(settings.endpoint.find_last_not_of('/') + 1);
  const char* offline =
      variables.text({"HF_HUB_OFFLINE"}).empty() ? "TRANSFORMERS_OFFLINE" : "HF_HUB_OFFLINE";
  if (variables.is_on(offline)) {
    settings.offline_by = offline;
  } else if (!variables.is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
    read_token(settings, variables, variables.path({"HF_TOKEN_PATH"}, home / "token"));
  }
  return settings;
}

}  // namespace bevatron::hub
