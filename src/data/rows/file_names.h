#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/files.h"
#include "data/parts.h"
#include "data/rows/reader.h"

// What the name of a data file says about it.

namespace bevatron {

/// With the letters of ASCII in lower case.
std::string lowered(std::string name);

bool has_compressed_name(const Path& file);
/// ".jsonl" for "a.JSONL.gz"
std::string data_extension(const Path& file);
/// The form that the name promises, if any.
std::optional<RowForm> form_of_name(const Path& file);

/// A README, a licence, or a file in which `datasets` keeps its notes.
bool describes_data(const Path& file);

/// The parts that the words of a name stand for: "c4-validation.00", "testSet".
std::set<Part> parts_in_name(const std::string& name);

/// Relative to `folder` and sorted, without those that are hidden or that describe data. Links are
/// followed.
std::vector<Path> files_below(const Path& folder);

/// As a shell matches a path, where "**" stands for any folders.
bool matches_pattern(const Path& pattern, const Path& file);

}  // namespace bevatron
