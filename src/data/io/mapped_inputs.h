#pragma once

#include <array>
#include <map>
#include <string>

#include "base/files.h"

// A mapped file shows what another program writes to it, and faults where it has been cut short.

namespace bevatron {

/// From now on, such a fault names the file and ends the process with status 1.
void name_files_that_fault();

/// The files that this process has mapped read-only, as they are at construction. Each is followed
/// through its mapping, which needs no descriptor and outlasts its name.
class MappedInputs {
 public:
  MappedInputs();

  /// From the least to the most harm.
  enum class Change {
    none,
    touched,     ///< It was written to, and has all the bytes that it had.
    unverified,  ///< It was written to, and is too large for file_digest to read whole.
    rewritten,
  };
  struct Finding {
    Change change = Change::none;
    Path file;
  };
  /// The worst change. To be renamed, linked, deleted or given other rights is none.
  Finding find_change();

 private:
  struct Stamp {
    uint64_t inode = 0;
    int64_t size = 0;
    int64_t modified = 0;  ///< In nanoseconds. Any program can set it back, unlike `changed`.
    int64_t changed = 0;
    std::array<uint64_t, 4> links_and_rights{};

    static Stamp of(const Path& file);
    bool operator==(const Stamp&) const = default;
  };

  struct Input {
    Path file;
    Stamp stamp;
    uint64_t digest = 0;

    /// Takes over a harmless change. `name` is the file's now, and `start` where it is mapped.
    Change compare(const Path& name, const std::byte* start);
  };

  std::map<std::string, Input, std::less<>> inputs_;  ///< By device and inode.
};

}  // namespace bevatron
