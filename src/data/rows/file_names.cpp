#include "data/rows/file_names.h"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>

#include "base/error.h"

namespace bevatron {
namespace {

/// `above` holds the folders on the way here, to which a link may lead back.
void add_files_below(const Path& root, const Path& folder, std::vector<Path>& above,
                     std::vector<Path>& files) {
  std::error_code error;
  const Path real = std::filesystem::canonical(root / folder, error);
  if (std::ranges::count(above, real) > 0) return;
  above.push_back(real);
  for (const auto& entry : std::filesystem::directory_iterator(root / folder, error)) {
    const Path name = entry.path().filename();
    if (name.string().starts_with('.') || name.string().starts_with("__")) continue;
    if (std::error_code ignored; entry.is_directory(ignored)) {
      add_files_below(root, folder / name, above, files);
    } else if (!describes_data(name)) {
      files.push_back(folder / name);
    }
  }
  if (error) fail("cannot read {}: {}", (root / folder).string(), error.message());
  above.pop_back();
}

}  // namespace

std::string lowered(std::string name) {
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return name;
}

bool has_compressed_name(const Path& file) {
  constexpr std::array kSuffixes{".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"};
  return std::ranges::count(kSuffixes, lowered(file.extension())) > 0;
}

std::string data_extension(const Path& file) {
  return lowered(has_compressed_name(file) ? file.stem().extension() : file.extension());
}

std::optional<RowForm> form_of_name(const Path& file) {
  using enum RowForm;
  constexpr std::pair<std::string_view, RowForm> kForms[] = {
      {".txt", text},    {".text", text},   {".json", json},    {".jsonl", json},
      {".ndjson", json}, {".csv", csv},     {".tsv", csv},      {".parquet", parquet},
      {".pq", parquet},  {".arrow", arrow}, {".arrows", arrow}, {".feather", arrow}};
  const std::string extension = data_extension(file);
  for (const auto& [known, form] : kForms) {
    if (extension == known) return form;
  }
  return std::nullopt;
}

bool describes_data(const Path& file) {
  constexpr std::array kNotes{"license",   "licence",  "copying",     "notice",
                              "changelog", "citation", "requirements"};
  constexpr std::array kSettings{"dataset_info.json", "dataset_infos.json", "dataset_dict.json",
                                 "state.json",        "config.json",        "_success"};
  const std::string name = lowered(file.filename());
  const bool is_prose = form_of_name(name).value_or(RowForm::text) == RowForm::text;
  // "LICENSE-MIT" is a note, but "license-plates.txt" is a document.
  const bool is_note = std::ranges::count(kNotes, name.substr(0, name.find('.'))) > 0 ||
                       name.substr(0, name.find_first_of("._-")) == "readme" ||
                       ::fnmatch("LICEN[CS]E[-_]*", file.filename().c_str(), 0) == 0;
  return (is_prose && is_note) || std::ranges::count(kSettings, name) > 0 ||
         (name.starts_with("cache-") && name.ends_with(".arrow"));
}

std::set<Part> parts_in_name(const std::string& name) {
  using enum Part;
  constexpr std::pair<std::string_view, Part> kWords[] = {
      {"train", train}, {"training", train}, {"validation", valid}, {"valid", valid},
      {"val", valid},   {"dev", valid},      {"test", test},        {"testing", test},
      {"eval", test},   {"evaluation", test}};
  std::set<Part> parts;
  bool is_held_out = false;
  std::string word;
  for (const char letter : lowered(name) + ' ') {
    if (letter >= 'a' && letter <= 'z') {
      word += letter;
      continue;
    }
    for (const auto& [known, part] : kWords) {
      if (!word.starts_with(known)) continue;
      const std::string rest = word.substr(known.size());
      if (rest.empty() || rest == "set" || rest == "data") parts.insert(part);
    }
    is_held_out = is_held_out || word == "holdout" || word == "heldout";
    word.clear();
  }
  if (is_held_out && !parts.contains(valid)) parts.insert(test);
  return parts;
}

std::vector<Path> files_below(const Path& folder) {
  std::vector<Path> above;
  std::vector<Path> files;
  add_files_below(folder, {}, above, files);
  std::ranges::sort(files, {}, &Path::native);
  return files;
}

bool matches_pattern(const Path& pattern, const Path& file) {
  const std::vector<Path> names(file.begin(), file.end());
  // Whether the pattern so far can match the first k names.
  std::vector<bool> reaches(names.size() + 1);
  reaches[0] = true;
  for (const Path& piece : pattern) {
    if (piece == ".") continue;
    std::vector<bool> next(reaches.size());
    for (size_t k = 0; k < next.size(); ++k) {
      next[k] = piece == "**" ? reaches[k] || (k > 0 && next[k - 1])
                              : k > 0 && reaches[k - 1] &&
                                    ::fnmatch(piece.c_str(), names[k - 1].c_str(), 0) == 0;
    }
    reaches = std::move(next);
  }
  return reaches.back();
}

}  // namespace bevatron
