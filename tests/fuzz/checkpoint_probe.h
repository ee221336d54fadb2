#pragma once

#include <fstream>
#include <string>
#include <string_view>

#include "checkpoint/inspect.h"
#include "checkpoint/native/checksum.h"

namespace bevatron::test {

/// Gives one file of a checkpoint other contents, and then reads all of the checkpoint. Returns
/// whether it was accepted. Any failure but an Error that is meant for users escapes.
inline bool probe_checkpoint(const Path& folder, const Path& file, std::string contents) {
  constexpr size_t kSeal = std::string_view("{\n  \"checksum\": \"").size();
  if (file.filename() == "checkpoint.json" && contents.size() > kSeal + 16) {
    // Sealed anew, or nothing would get past the checksum.
    contents.replace(kSeal, 16, fmt::format("{:016x}", checksum_of(contents.substr(kSeal + 16))));
  }
  std::filesystem::remove(folder / file);  // Overwriting would make ext4 wait for the disk.
  std::ofstream(folder / file, std::ios::binary) << contents;
  try {
    const auto checkpoint = open_best_checkpoint(folder, {});
    verify_checkpoint(*checkpoint);
    return !describe_checkpoint(*checkpoint).empty();
  } catch (const Error& error) {
    if (std::string_view(error.what()).starts_with("internal error")) throw;
    return false;
  }
}

}  // namespace bevatron::test
