#include "data/energon/catalog.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "data/energon/braces.h"
#include "data/energon/yaml_field.h"

namespace bevatron {
namespace {

constexpr int kMaxNesting = 16;
constexpr int kMaxReferences = 100'000;

struct TypeSpec {
  std::string_view stem;  ///< Followed by "Sample", or in old files by "Webdataset".
  std::string_view name;
  std::array<std::string_view, 4> needed_fields;
};

/// In the order of SampleType.
constexpr std::array kTypes{
    TypeSpec{"Captioning", "CaptioningSample", {"image", "caption"}},
    TypeSpec{"VQA", "VQASample", {"image", "context", "answers"}},
    TypeSpec{"MultiChoiceVQA", "MultiChoiceVQASample", {"image", "context", "choices"}},
    TypeSpec{"SimilarityInterleaved", "SimilarityInterleavedSample", {"images", "texts"}},
    TypeSpec{"OCR", "OCRSample", {"image", "text"}},
};

bool is_file(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

/// Reads the files of one catalog. References can name the same file again and again, so that a few
/// small files would take hours: that repeated work has a limit.
class YamlFiles {
 public:
  YamlField read(const Path& path) {
    std::error_code ignored;
    const auto [known, is_new] = files_.try_emplace(weakly_canonical(path, ignored));
    repeating_ = !is_new;
    if (is_new) return YamlField::read(path);
    if (!known->second) known->second = YamlField::read(path);
    count_work(*known->second, known->second->extent());
    return *known->second;
  }

  /// For `steps` on `field`, of the file that was read last.
  void count_work(const YamlField& field, int64_t steps) {
    constexpr int64_t kMaxRepeatedSteps = 1 << 22;
    if (repeating_) repeated_steps_ += steps;
    if (repeated_steps_ <= kMaxRepeatedSteps) return;
    field.refuse("is reached too often; name each data set once, with the sum of its weights");
  }

 private:
  std::map<Path, std::optional<YamlField>> files_;  ///< Only those that are read twice are kept.
  bool repeating_ = false;
  int64_t repeated_steps_ = 0;
};

/// What a reference asks of the data set or metadataset that it names.
struct Request {
  Path path;
  std::string split;
  double weight = 1;
  std::map<std::string, bool> flavors;
  std::string dataset_file;  ///< Empty for the usual one.
  std::string split_file = "split.yaml";
  int depth = 0;
};

/// The outermost value of a subflavor holds.
void add_flavors(const YamlField& owner, std::map<std::string, bool>& flavors) {
  const auto subflavors = owner.find("subflavors");
  if (!subflavors) return;
  for (const auto& [name, value] : subflavors->members()) {
    const bool holds = flavors.emplace(name, value.is_true()).first->second;
    if (holds && (name == "augmentation" || name == "has_video")) {
      value.refuse("is not supported; set it to False, or leave the data set out");
    }
  }
}

SampleType read_type(const YamlField& description) {
  const YamlField field = description.find("sample_type").value_or(description)["__class__"];
  const std::string name = field.text();
  std::string known;
  for (size_t type = 0; type < kTypes.size(); ++type) {
    if (name == kTypes[type].name || name == std::string(kTypes[type].stem) + "Webdataset") {
      return static_cast<SampleType>(type);
    }
    known.append(known.empty() ? "" : ", ").append(kTypes[type].name);
  }
  field.refuse(fmt::format("is {}, but the sample types are {}", excerpt(name), known));
}

void read_description(Request request, YamlFiles& files, DatasetEntry& entry) {
  const Path meta = request.path / kMetaFolder;
  if (request.dataset_file.empty()) {
    request.dataset_file = is_file(meta / kOwnDescription) ? kOwnDescription : "dataset.yaml";
  }
  const YamlField description = files.read(meta / request.dataset_file);
  if (const auto version = description.find("format_version");
      version && version->count() > kOwnDescriptionVersion) {
    version->refuse("is newer than this program; update bevatron");
  }
  if (const auto loader = description.find("sample_loader")) {
    loader->refuse(fmt::format(
        "names Python code, which bevatron cannot run. Write the sample_type and a field_map (such "
        "as `image: jpg` and `context: json[question]`) into {}, or rebuild the data set with "
        "`bevatron preprocess --image-folder`",
        (meta / kOwnDescription).string()));
  }
  entry.type = read_type(description);
  const YamlField field_map = description["field_map"];
  for (const auto& [field, source] : field_map.members()) {
    if (source.is_true()) entry.field_map[field] = source.text();
  }
  for (const std::string_view field : kTypes[static_cast<size_t>(entry.type)].needed_fields) {
    if (field.empty() || entry.field_map.contains(std::string(field))) continue;
    field_map.refuse(fmt::format("has no `{}`, which a {} needs", field, name_of(entry.type)));
  }
  add_flavors(description, request.flavors);
  for (const auto& [name, holds] : request.flavors) {
    if (holds) entry.flavors.insert(name);
  }
}

std::vector<std::string> expanded_names(const std::optional<YamlField>& patterns,
                                        YamlFiles& files) {
  std::vector<std::string> names;
  size_t bytes = 0;
  for (const YamlField& item : patterns ? patterns->items() : std::vector<YamlField>()) {
    const std::string pattern = item.text();
    try {
      for (std::string& name : expand_braces(pattern)) {
        bytes += name.size();
        names.push_back(std::move(name));
      }
    } catch (const Error& error) {
      item.refuse(fmt::format("cannot be read: {}", error.what()));
    }
    if (names.size() > kMaxExpandedNames || bytes > kMaxExpandedBytes) {
      item.refuse("lists more than 2^20 names, or 64 MiB of them");
    }
  }
  if (patterns) files.count_work(*patterns, static_cast<int64_t>(names.size() + bytes / 16));
  return names;
}

std::vector<ShardEntry> read_shards(const Request& request, YamlFiles& files) {
  const Path meta = request.path / kMetaFolder;
  const Path info = meta / (is_file(meta / ".info.json") ? ".info.json" : ".info.yaml");
  std::map<std::string, int64_t> counts;
  for (const auto& [name, count] : files.read(info)["shard_counts"].members()) {
    counts[name] = count.count();
  }
  const YamlField splits = files.read(meta / request.split_file);
  const std::vector<std::string> listed = expanded_names(splits.find("exclude"), files);
  const std::set<std::string> excluded(listed.begin(), listed.end());
  const auto part = splits["split_parts"].find(request.split);

  std::vector<ShardEntry> shards;
  for (const std::string& name : expanded_names(part, files)) {
    if (excluded.contains(name)) continue;
    if (!counts.contains(name)) {
      part->refuse(fmt::format("lists {}, but {} does not; prepare the data set again",
                               excerpt(name), info.string()));
    }
    ShardEntry& shard = shards.emplace_back(ShardEntry{name, counts[name]});
    const std::string prefix = name + "/";
    for (auto key = excluded.lower_bound(prefix); key != excluded.end() && key->starts_with(prefix);
         ++key) {
      shard.excluded.insert(key->substr(prefix.size()));
    }
  }
  return shards;
}

class CatalogReader {
 public:
  /// False if what the request names has no such split.
  bool add(const Request& request) {
    if (is_file(request.path)) return add_metadataset(request);
    std::error_code ignored;
    if (!std::filesystem::exists(request.path, ignored)) {
      fail("{} does not exist; name an Energon metadataset or data set", request.path.string());
    }
    if (!is_energon_path(request.path)) {
      fail(
          "{} has no {} folder; run `energon prepare` on its tars, or make a data set with "
          "`bevatron preprocess --image-folder`",
          request.path.string(), kMetaFolder);
    }
    DatasetEntry entry{.folder = request.path, .weight = request.weight};
    read_description(request, files_, entry);
    entry.shards = read_shards(request, files_);
    if (entry.shards.empty()) return false;
    entries_.push_back(std::move(entry));
    return true;
  }

  std::vector<DatasetEntry> take() { return std::move(entries_); }

 private:
  bool add_metadataset(const Request& request) {
    const auto split = files_.read(request.path)["splits"].find(request.split);
    if (!split) return false;
    if (split->find("path")) {
      add_reference(*split, request, 1);
      return true;
    }
    split->allow_only({"datasets", "blend", "path"});
    const YamlField blend = split->find("blend") ? (*split)["blend"] : (*split)["datasets"];
    const std::vector<YamlField> references = blend.items();
    double sum = 0;
    for (const YamlField& reference : references) sum += weight_of(reference);
    if (!references.empty() && sum == 0) blend.refuse("has no weight above 0");
    for (const YamlField& reference : references) {
      const double weight = weight_of(reference);
      if (weight > 0) add_reference(reference, request, weight / sum);
    }
    return !references.empty();
  }

  static double weight_of(const YamlField& reference) {
    const auto field = reference.find("weight");
    const double weight = field ? field->number() : 1;
    if (weight < 0 || weight > 1e30) field->refuse("must be from 0 to 1e30");
    return weight;
  }

  void add_reference(const YamlField& reference, const Request& outer, double share) {
    reference.allow_only({"path", "weight", "split_part", "subflavors", "subflavor",
                          "dataset_config", "split_config", "shuffle_over_epochs_multiplier"});
    const YamlField path = reference["path"];
    if (outer.depth == kMaxNesting) path.refuse("nests metadatasets too deeply, or in a circle");
    if (++references_ > kMaxReferences) path.refuse("is past the limit of 100,000 data sets");
    const auto text_or = [&](std::string_view key, const std::string& otherwise) {
      const auto field = reference.find(key);
      return field ? field->text() : otherwise;
    };
    Request request{.path = outer.path.parent_path() / path.text(),
                    .split = text_or("split_part", outer.split),
                    .weight = outer.weight * share,
                    .flavors = outer.flavors,
                    .dataset_file = text_or("dataset_config", ""),
                    .split_file = text_or("split_config", "split.yaml"),
                    .depth = outer.depth + 1};
    add_flavors(reference, request.flavors);
    if (std::error_code ignored; !std::filesystem::exists(request.path, ignored)) {
      path.refuse(fmt::format("names {}, which does not exist", request.path.string()));
    }
    if (!add(request)) {
      path.refuse(fmt::format("names {}, which has no `{}` split; choose another with split_part",
                              request.path.string(), request.split));
    }
  }

  YamlFiles files_;
  std::vector<DatasetEntry> entries_;
  int references_ = 0;
};

}  // namespace

std::string_view name_of(SampleType type) { return kTypes[static_cast<size_t>(type)].name; }

bool is_energon_path(const Path& path) {
  std::error_code ignored;
  return is_file(path) ? path.extension() == ".yaml" || path.extension() == ".yml"
                       : std::filesystem::is_directory(path / kMetaFolder, ignored);
}

std::vector<DatasetEntry> read_catalog(const Path& path, std::string_view split) {
  CatalogReader reader;
  reader.add({.path = path, .split = std::string(split)});
  return reader.take();
}

}  // namespace bevatron
