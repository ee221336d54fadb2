#pragma once

#include <optional>
#include <vector>

#include "base/files.h"

// A mapped file shows what another program writes to it, and faults where it has been cut short.

namespace bevatron {

/// From now on, such a fault names the file and ends the process with status 1.
void name_files_that_fault();

/// The files that this process has mapped read-only, as they are at construction.
class MappedInputs {
 public:
  MappedInputs();

  struct Rewrite {
    Path file;
    bool looks_the_same = false;  ///< By file_digest, which reads only parts of a large file.
  };
  /// A file whose size or time has changed since; one that looks different, if there is such. One
  /// that was deleted or replaced by a new file does not count, as the mapping keeps the old one.
  std::optional<Rewrite> find_rewrite() const;

 private:
  struct Stamp {
    uint64_t inode = 0;
    int64_t size = 0;
    int64_t nanoseconds = 0;

    static Stamp of(const Path& file);
    bool operator==(const Stamp&) const = default;
  };

  struct Input {
    Path file;
    Stamp stamp;
    uint64_t digest = 0;
  };

  std::vector<Input> inputs_;
};

}  // namespace bevatron
