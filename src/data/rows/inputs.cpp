#include "data/rows/inputs.h"

#include <glob.h>

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "data/rows/data_folder.h"
#include "data/rows/file_names.h"

namespace bevatron {
namespace {

bool is_folder(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

/// A file may have such marks in its own name.
bool is_pattern(const std::string& word) {
  std::error_code ignored;
  return word.find_first_of("*?[{") != word.npos && !std::filesystem::exists(word, ignored);
}

std::vector<Path> globbed(const std::string& pattern) {
  glob_t found{};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> owner(&found, ::globfree);
  ::glob(pattern.c_str(), GLOB_TILDE, nullptr, &found);
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

/// "a{b,c}" gives "ab" and "ac". glob's own braces pass over a file that is missing.
std::vector<std::string> alternatives_of(const std::string& pattern) {
  const size_t close = pattern.find('}');
  const size_t open = pattern.rfind('{', close);
  if (close == pattern.npos || open == pattern.npos) return {pattern};
  std::vector<std::string> alternatives;
  for (size_t begin = open + 1, end = 0; begin <= close; begin = end + 1) {
    end = std::min(pattern.find(',', begin), close);
    std::ranges::move(alternatives_of(pattern.substr(0, open) + pattern.substr(begin, end - begin) +
                                      pattern.substr(close + 1)),
                      std::back_inserter(alternatives));
  }
  return alternatives;
}

/// `pattern` has no braces.
void add_matches(const std::string& pattern, std::set<std::string>& paths) {
  if (const size_t stars = pattern.find("**"); stars != pattern.npos) {
    const size_t rest = pattern.rfind('/', stars) + 1;
    for (const Path& folder : globbed(rest == 0 ? "./" : pattern.substr(0, rest))) {
      for (const Path& file : files_below(folder)) {
        if (matches_pattern(pattern.substr(rest), file)) paths.insert(folder / file);
      }
    }
    return;
  }
  const std::vector<Path> found = globbed(pattern);
  if (found.empty() && !is_pattern(pattern)) fail("{} does not exist", pattern);
  for (const Path& path : found) {
    if (!describes_data(path)) paths.insert(path);
  }
}

std::vector<Path> paths_matching(const std::string& pattern) {
  std::set<std::string> paths;
  for (const std::string& alternative : alternatives_of(pattern)) add_matches(alternative, paths);
  if (paths.empty()) fail("no data file matches the pattern {}", pattern);
  return {paths.begin(), paths.end()};
}

/// A shell's `*` takes every split.
void warn_of_mixed_splits(const std::vector<Path>& files, const Log& log) {
  if (files.size() < 2) return;
  Path common = files[0].parent_path();
  for (const Path& file : files) {
    while (common.has_relative_path() && !file.string().starts_with((common / "").string())) {
      common = common.parent_path();
    }
  }
  const Path* trained = nullptr;
  const Path* held_out = nullptr;
  for (const Path& file : files) {
    const std::set<Part> parts = parts_in_name(file.string().substr(common.string().size()));
    if (parts.size() == 1) (parts.contains(Part::train) ? trained : held_out) = &file;
  }
  if (trained == nullptr || held_out == nullptr) return;
  log.warn("{} is read together with {}; to keep the splits apart, name the files of one",
           held_out->string(), trained->string());
}

}  // namespace

std::vector<Path> expand_inputs(const std::vector<std::string>& words, Part part, const Log& log) {
  if (std::ranges::count(words, "-") > 1) fail<UsageError>("'-', standard input, is named twice");
  std::vector<Path> files;
  for (const std::string& word : words) {
    for (const Path& path : is_pattern(word) ? paths_matching(word) : std::vector<Path>{word}) {
      if (path != "-" && is_folder(path)) {
        std::ranges::move(DataFolder(path).files(part, log), std::back_inserter(files));
      } else if (words.size() > 1 && describes_data(path) && path.extension() == ".md") {
        log.info("leaving out {}, which describes the data", path.string());
      } else {
        files.push_back(path);
      }
    }
  }
  warn_of_mixed_splits(files, log);
  return files;
}

bool folder_has_split(const std::string& word, Part part) {
  return is_folder(word) && DataFolder(word).has_split(part);
}

bool is_pipe(const Path& file) {
  std::error_code ignored;
  return file == "-" || std::filesystem::is_other(file, ignored);
}

std::string input_name(const Path& file) { return file == "-" ? "standard input" : file.string(); }

}  // namespace bevatron
