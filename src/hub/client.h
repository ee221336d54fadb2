#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>

#include "base/error.h"
#include "base/log.h"
#include "hub/name.h"
#include "hub/network_plugin.h"
#include "hub/settings.h"

namespace bevatron::hub {

/// The hub has the model, but says that it lacks the revision.
class UnknownRevision : public Error {
 public:
  using Error::Error;
};

struct Listing {
  std::string commit;
  std::set<std::string> files;  ///< Only plain paths.
};

struct RemoteFile {
  std::string path;
  std::string etag;  ///< A plain file name. On the hub itself it is the hash of the contents.
  int64_t size = 0;
};

/// Asks the hub about one model. It waits and tries again where that may help, and otherwise throws
/// an Error with the reason and the way out. Only the endpoint's own origin is shown the token.
class Client {
 public:
  Client(const Settings& settings, Name name, const Log& log);

  /// Whoever has a copy to fall back on should not be `patient`.
  Listing list(bool patient);
  RemoteFile examine(const std::string& commit, const std::string& path);
  /// Completes what `partial` holds of the file, and checks it. `on_progress` gets the size so far.
  void download(const std::string& commit, const RemoteFile& file, const Path& partial,
                const std::function<void(int64_t)>& on_progress);

 private:
  std::string url_of(const std::string& commit, const std::string& path) const;
  /// Follows redirects, until `suffices` is true of one.
  HttpReply follow(HttpRequest request, const std::function<bool(const HttpReply&)>& suffices = {});
  /// Whether `reply` is good. If not, it waits for the next attempt, or throws.
  bool succeeded(const HttpReply& reply, const std::string& subject, int& attempts_left) const;
  [[noreturn]] void explain(const HttpReply& reply, const std::string& subject) const;
  void fetch_rest(const std::string& commit, const RemoteFile& file, const Path& partial,
                  const std::function<void(int64_t)>& on_progress);
  bool is_intact(const RemoteFile& file, const Path& copy) const;

  const Settings& settings_;
  Name name_;
  const Log& log_;
  std::unique_ptr<Network> network_;
  std::string origin_;
  std::string shown_origin_;  ///< Without a password, or the usual port.
};

}  // namespace bevatron::hub
