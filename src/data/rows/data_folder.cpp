#include "data/rows/data_folder.h"

#include <fnmatch.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/json.h"
#include "base/numbers.h"
#include "base/text.h"
#include "data/rows/file_names.h"

namespace bevatron {
namespace {

constexpr int64_t kMaxCardBytes = int64_t{16} << 20;
constexpr PerPart<std::string_view> kSplitNames{"train", "validation", "test"};

bool is_there(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

/// In the hub's cache, a data set's folder holds a snapshot of each revision.
Path main_snapshot(const Path& folder) {
  if (!is_there(folder / "snapshots") || !is_there(folder / "blobs")) return folder;
  if (!is_there(folder / "refs/main")) {
    fail("{} has no main revision; name one of the folders in its snapshots", folder.string());
  }
  const std::string commit = read_text_file(folder / "refs/main", 1024);
  return folder / "snapshots" / commit.substr(0, commit.find('\n'));
}

/// The names in the list `key` of one of save_to_disk's files, each under `member` if that is
/// given.
std::vector<Path> saved_names(const Path& file, const char* key, const char* member = nullptr) {
  try {
    const Json saved = read_json_file(file);
    std::vector<Path> names;
    for (const Json& item : saved.at(key)) {
      names.push_back(
          Path((member != nullptr ? item.at(member) : item).get<std::string>()).filename());
    }
    return names;
  } catch (const Json::exception&) {
    fail("{} has no list '{}' as save_to_disk writes it; name the data files themselves",
         file.string(), key);
  }
}

FolderSplit saved_split(const Path& folder, const Path& name) {
  FolderSplit split{.name = name};
  for (const Path& file : saved_names(folder / name / "state.json", "_data_files", "filename")) {
    split.files.push_back(name / file);
  }
  return split;
}

/// Of "train_sft-00000-of-00003-a1b2.parquet": "train_sft" and 3.
struct ShardName {
  std::string split;
  int64_t count = 0;

  explicit ShardName(const std::string& name) {
    constexpr size_t kDigits = 5;
    const size_t of = name.find("-of-");
    if (of == name.npos || of <= kDigits ||
        ::fnmatch("[-._][0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*",
                  name.c_str() + of - kDigits - 1, 0) != 0) {
      return;
    }
    split = name.substr(0, of - kDigits - 1);
    count = std::stoi(name.substr(of + 4, kDigits));
  }
};

/// The outermost name in the path that speaks of a split gives it, and the folders above that one
/// are its configuration.
FolderSplit split_by_name(const Path& file) {
  Path config;
  for (const Path& piece : file) {
    if (const std::set<Part> parts = parts_in_name(piece); !parts.empty()) {
      if (config / piece != file) return {config, piece};
      const ShardName shard(piece);
      if (shard.count > 0 && !parts_in_name(shard.split).empty()) return {config, shard.split};
      return {config, std::string(kSplitNames[static_cast<size_t>(*parts.begin())])};
    }
    config /= piece;
  }
  return {};
}

std::string title_of(const FolderSplit& split) {
  if (split.name.empty()) return "files of no split such as " + excerpt(split.files[0].string());
  if (split.config.empty() || split.config == "default") return excerpt(split.name);
  return fmt::format("{} of {}", excerpt(split.name), excerpt(split.config));
}

std::string count_of_files(size_t count) {
  return count == 1 ? "1 file" : format_count(static_cast<int64_t>(count)) + " files";
}

}  // namespace

std::vector<FolderSplit> splits_by_names(const Path& folder, const std::vector<Path>& files) {
  std::map<std::pair<std::string, std::string>, std::vector<Path>> groups;
  for (const Path& file : files) {
    if (parts_in_name(file).size() > 1) {
      fail("by its name, {} belongs to two splits; name the files to read, with a pattern",
           (folder / file).string());
    }
    const FolderSplit split = split_by_name(file);
    groups[{split.config, split.name}].push_back(file);
  }
  // In train/chunk1/train_0.jsonl, the folder is the split, and its subfolders are no
  // configurations.
  const std::string own_name = (folder / "").parent_path().filename();
  if (std::ranges::count(kSplitNames, own_name) > 0 &&
      std::ranges::all_of(groups, [&](const auto& group) {
        return group.first.second == groups.begin()->first.second;
      })) {
    return {{.files = files}};
  }
  std::vector<FolderSplit> splits;
  splits.reserve(groups.size());
  for (auto& [key, members] : groups) splits.push_back({key.first, key.second, std::move(members)});
  return splits;
}

std::string some_names(const std::vector<std::string>& names) {
  constexpr size_t kShown = 6;
  std::string text;
  for (size_t k = 0; k < std::min(names.size(), kShown); ++k) {
    text += (k == 0 ? "" : k + 1 == names.size() ? " and " : ", ") + names[k];
  }
  return names.size() > kShown ? fmt::format("{} and {} more", text, names.size() - kShown) : text;
}

DataFolder::DataFolder(const Path& folder) : folder_(main_snapshot(folder)) {
  if (is_there(folder_ / "dataset_dict.json")) {
    for (const Path& name : saved_names(folder_ / "dataset_dict.json", "splits")) {
      splits_.push_back(saved_split(folder_, name));
    }
  } else if (is_there(folder_ / "state.json") && is_there(folder_ / "dataset_info.json")) {
    splits_.push_back(saved_split(folder_, {}));
  } else {
    std::vector<Path> files;
    for (const Path& file : files_below(folder_)) {
      if (form_of_name(file)) {
        files.push_back(file);
      } else {
        other_files_.push_back(file);
      }
    }
    if (const Path card = folder_ / "README.md"; is_there(card)) {
      splits_ =
          splits_of_card(read_text_file(card, kMaxCardBytes, Unmarked::any_bytes), card, files);
    }
    if (splits_.empty()) splits_ = splits_by_names(folder_, files);
    std::set<std::string> unlisted(files.begin(), files.end());
    for (const FolderSplit& split : splits_) {
      for (const Path& file : split.files) unlisted.erase(file);
    }
    other_files_.insert(other_files_.begin(), unlisted.begin(), unlisted.end());
  }
  std::erase_if(splits_, [](const FolderSplit& split) { return split.files.empty(); });
}

std::vector<const FolderSplit*> DataFolder::splits_for(Part part) const {
  std::vector<const FolderSplit*> found;
  for (const FolderSplit& split : splits_) {
    if (parts_in_name(split.name) == std::set{part}) found.push_back(&split);
  }
  return found;
}

void DataFolder::refuse(std::string_view doubt, const Path& example) const {
  fail("{} {}; name the folder or the files to read, or a pattern for them, such as {}",
       folder_.string(), doubt, (folder_ / example).string());
}

const FolderSplit& DataFolder::choose(Part part) const {
  if (splits_.empty()) {
    fail(
        "the directory {} has no file named as JSON, Parquet, Arrow, CSV, TSV or text (.txt); name "
        "the files to read, or a pattern for them",
        folder_.string());
  }
  if (splits_.size() == 1 && parts_in_name(splits_[0].name).empty()) return splits_[0];
  const std::string_view wanted = kSplitNames[static_cast<size_t>(part)];
  const std::vector<const FolderSplit*> found = splits_for(part);
  std::vector<std::string> titles;
  if (found.empty()) {
    for (const FolderSplit& split : splits_) titles.push_back(title_of(split));
    refuse(fmt::format("has no {} split, only {}", wanted, some_names(titles)),
           splits_[0].files[0]);
  }
  const auto exact = std::ranges::find(found, wanted, &FolderSplit::name);
  const FolderSplit& chosen = exact != found.end() ? **exact : *found[0];
  for (const FolderSplit* split : found) {
    if (exact == found.end() || split == *exact || split->config != chosen.config) {
      titles.push_back(title_of(*split));
    }
  }
  if (titles.size() > 1) {
    refuse(fmt::format("has several {} splits: {}", wanted, some_names(titles)), chosen.files[0]);
  }
  return chosen;
}

/// Data sets often ship the same rows in two forms.
void DataFolder::check_one_copy(const FolderSplit& split) const {
  std::map<Path, Path> stems;
  for (const Path& file : split.files) {
    const Path stem = file.string().substr(0, file.string().rfind(data_extension(file)));
    const auto [twin, is_new] = stems.try_emplace(stem, file);
    if (is_new && form_of_name(file) == form_of_name(split.files[0])) continue;
    refuse(fmt::format("has data in two forms, {} and {}, which may hold the same rows",
                       (is_new ? split.files[0] : twin->second).string(), file.string()),
           file.parent_path() / ("*" + file.extension().string()));
  }
}

std::vector<Path> DataFolder::files(Part part, const Log& log) const {
  const FolderSplit& chosen = choose(part);
  check_one_copy(chosen);
  std::vector<std::string> others;
  size_t in_splits = 0;
  size_t in_none = 0;
  for (const FolderSplit& split : splits_) {
    if (&split != &chosen) others.push_back(title_of(split));
    (split.name.empty() ? in_none : in_splits) += split.files.size();
  }
  // Among many documents, one whose title has the word "train" is no split.
  if (in_splits > 0 && in_none > in_splits) {
    refuse(fmt::format("has {} of no split beside the split {}", count_of_files(in_none),
                       title_of(chosen)),
           chosen.files[0]);
  }
  if (!other_files_.empty()) others.push_back("other files such as " + excerpt(other_files_[0]));
  log.info("{}: taking {}{}{}", folder_.string(),
           chosen.name.empty() ? "" : fmt::format("the split {}, in ", title_of(chosen)),
           count_of_files(chosen.files.size()),
           others.empty() ? "" : "; leaving out " + some_names(others));
  const int64_t shards = ShardName(chosen.files[0].filename()).count;
  if (shards > std::ssize(chosen.files)) {
    log.warn("{} has only {} of the {} shards of {}; is its download complete?", folder_.string(),
             chosen.files.size(), shards, chosen.files[0].string());
  }
  std::vector<Path> paths;
  paths.reserve(chosen.files.size());
  for (const Path& file : chosen.files) paths.push_back(folder_ / file);
  return paths;
}

}  // namespace bevatron
