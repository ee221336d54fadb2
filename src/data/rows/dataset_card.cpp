// The `configs` at the head of a data set's README.md, by which the hub divides it.

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "data/energon/yaml_field.h"
#include "data/rows/data_folder.h"
#include "data/rows/file_names.h"

namespace bevatron {
namespace {

std::vector<YamlField> one_or_several(const YamlField& field) {
  return field.is_list() ? field.items() : std::vector{field};
}

/// Only the splits of which some file is there.
std::vector<FolderSplit> splits_of_config(const YamlField& config, const Path& root,
                                          const std::vector<Path>& files) {
  const auto text_at = [&](std::string_view key, const char* otherwise) {
    const std::optional<YamlField> value = config.find(key);
    return value ? value->text() : otherwise;
  };
  const Path folder = text_at("data_dir", "");
  std::vector<FolderSplit> splits;
  const auto add = [&](const std::string& name, const YamlField& patterns) {
    auto split = std::ranges::find(splits, name, &FolderSplit::name);
    if (split == splits.end())
      split = splits.insert(split, {text_at("config_name", "default"), name});
    std::set<Path> known(split->files.begin(), split->files.end());
    for (const YamlField& field : one_or_several(patterns)) {
      const Path pattern = folder / field.text();
      for (const Path& file : files) {
        if (matches_pattern(pattern, file) && known.insert(file).second) {
          split->files.push_back(file);
        }
      }
    }
  };
  if (const std::optional<YamlField> entries = config.find("data_files")) {
    for (const YamlField& entry : one_or_several(*entries)) {
      if (entry.is_text()) {
        add("train", entry);
      } else {
        add(entry["split"].text(), entry["path"]);
      }
    }
  } else if (!folder.empty()) {
    std::vector<Path> inside;
    std::ranges::copy_if(files, std::back_inserter(inside),
                         [&](const Path& file) { return matches_pattern(folder / "**", file); });
    splits = splits_by_names(root, inside);
    for (FolderSplit& split : splits) split.config = text_at("config_name", "default");
  }
  std::erase_if(splits, [](const FolderSplit& split) { return split.files.empty(); });
  return splits;
}

}  // namespace

std::vector<FolderSplit> splits_of_card(std::string_view readme, const Path& origin,
                                        const std::vector<Path>& files) {
  readme.remove_prefix(std::min(readme.find_first_not_of(" \t\r\n"), readme.size()));
  if (!readme.starts_with("---")) return {};
  const std::string_view head = readme.substr(0, readme.find("\n---"));
  if (head.find("\nconfigs:") == head.npos) return {};
  const std::optional<YamlField> configs =
      YamlField::parse(std::string(head), origin).find("configs");
  if (!configs) return {};
  std::vector<FolderSplit> chosen;
  std::vector<std::string> names;
  for (const YamlField& config : one_or_several(*configs)) {
    if (config.is_text()) continue;  // Older cards list only names.
    std::vector<FolderSplit> splits = splits_of_config(config, origin.parent_path(), files);
    if (splits.empty()) continue;
    const std::optional<YamlField> is_default = config.find("default");
    if (splits[0].config == "default" || (is_default && is_default->is_true())) return splits;
    names.push_back(splits[0].config);
    if (chosen.empty()) chosen = std::move(splits);
  }
  if (names.size() > 1) {
    fail(
        "{} lists several configurations, {}, and no default; name the folder or the files of "
        "one, such as {}",
        origin.string(), some_names(names), (origin.parent_path() / chosen[0].files[0]).string());
  }
  return chosen;
}

}  // namespace bevatron
