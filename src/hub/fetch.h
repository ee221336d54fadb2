#pragma once

#include <functional>
#include <string>

#include "base/log.h"
#include "hub/name.h"
#include "hub/settings.h"

namespace bevatron::hub {

struct Snapshot {
  Path folder;
  std::string commit;
};

struct Wanted {
  /// Besides the small files, which describe the model, its tokenizer, templates and images.
  bool weights = false;
  /// Optional; is shown the small files before any weights are downloaded, and may throw.
  std::function<void(const Path& folder)> check;
};

/// Brings into the cache what it lacks of the model. Where the hub cannot or may not be asked, the
/// commit that was fetched last serves. Any number of processes may do this at once.
Snapshot fetch(const Name& name, const Wanted& wanted, const Settings& settings, const Log& log);

}  // namespace bevatron::hub
