#pragma once

// Flags that name a Hugging Face folder also take a name on the hub. The command line keeps the
// name, and it is looked up only where its files are needed: a resumed run asks for nothing.

#include <string>
#include <string_view>

#include "config/findings.h"

namespace bevatron {

/// What the folder is for, which decides what is downloaded.
enum class FolderUse {
  model,      ///< With its weights, if the command reads any.
  tokenizer,  ///< Without them.
  encoder,    ///< An embedder or a vision tower, with its weights.
};

/// False for the commands that only want to know what model a folder holds.
bool reads_weights(Command command);

bool is_hub_name(std::string_view value, const Flags& flags);

/// `value` itself if it is a path. For a name on the hub, the folder in the cache that has its
/// files, which are downloaded if need be. If they cannot be had, the checks stop.
Path locate(std::string_view flag, const std::string& value, FolderUse use, Findings& findings);

/// "ORG/NAME@COMMIT" for a name on the hub, and nothing for a path.
std::optional<std::string> pinned_name(std::string_view flag, const std::string& value,
                                       const Flags& flags);

}  // namespace bevatron
