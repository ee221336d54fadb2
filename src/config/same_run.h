#pragma once

#include <string>

#include "base/files.h"
#include "config/flags/flags.h"

namespace bevatron {

/// With links followed. An empty path is no folder.
bool same_folder(const Path& one, const Path& other);

/// The first setting that tells the runs of two `train` commands apart, as in "--seed 5, and
/// this one has no --seed"; empty if there is none. Where and how a run computes, logs, saves and
/// pauses is not such a setting.
std::string run_difference(const Flags& saved, const Flags& given);

/// Whether there is such a setting apart from where files lie.
bool differ_beyond_paths(const Flags& saved, const Flags& given);

}  // namespace bevatron
