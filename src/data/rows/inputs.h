#pragma once

#include <string>
#include <vector>

#include "base/files.h"
#include "base/log.h"
#include "data/parts.h"

// From the words by which a user names data to its files.

namespace bevatron {

/// The files that `words` name, in a stable order. A word is a file, a pattern, a folder, or "-"
/// for standard input, which stays "-". A data set's folder gives its split for `part`, and the log
/// says so; one that lacks it, or leaves a doubt, is refused. A folder without splits gives all its
/// data for any part.
std::vector<Path> expand_inputs(const std::vector<std::string>& words, Part part, const Log& log);

/// Whether `word` is a data set's folder with splits, of which one is for `part`.
bool folder_has_split(const std::string& word, Part part);

/// True of standard input and of pipes, which one reader can read once.
bool is_pipe(const Path& file);

/// The file as messages name it.
std::string input_name(const Path& file);

}  // namespace bevatron
