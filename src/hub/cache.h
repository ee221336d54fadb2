#pragma once

#include <functional>
#include <optional>
#include <string>

#include "hub/client.h"

namespace bevatron::hub {

/// One model's part of huggingface_hub's cache:
///
///   models--ORG--NAME/blobs/ETAG               a file's contents; ETAG.incomplete while it comes
///                     snapshots/COMMIT/PATH    a link to its blob
///                     refs/REVISION            the commit that a branch or tag was last seen at
///                     .no_exist/COMMIT/PATH    says that the commit has no such file
///   .locks/models--ORG--NAME/ETAG.lock         held by whoever writes that blob
class Cache {
 public:
  Cache(const Settings& settings, const std::string& repository);

  Path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  /// The files that are here of the commit which `revision` was last seen at.
  std::optional<Listing> list(const std::string& revision) const;

  /// Has `complete` finish a partial file, unless the blob is there or another process brings it.
  void add_blob(const RemoteFile& file, const std::function<void(const Path& partial)>& complete,
                const Log& log) const;
  void add_to_snapshot(const std::string& commit, const RemoteFile& file) const;

  /// These two do nothing in a cache that may only be read.
  void note_revision(const std::string& revision, const std::string& commit) const;
  void note_absent(const std::string& commit, std::string_view path) const;

 private:
  Path blob_of(const RemoteFile& file) const { return folder_ / "blobs" / file.etag; }

  Path folder_;
  Path locks_;
  bool links_files_;
};

}  // namespace bevatron::hub
