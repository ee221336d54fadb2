#include "config/retro_project.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "checkpoint/json_fields.h"
#include "config/flags/flag_table.h"
#include "config/flags/words.h"
#include "config/hub_names.h"
#include "data/io/indexed_dataset.h"
#include "hub/name.h"
#include "retrieval/block_file.h"
#include "retrieval/project.h"

namespace bevatron {
namespace {

using Words = std::vector<std::string>;

constexpr std::string_view kChunkLength = "--retro-gpt-chunk-length";

/// Flags that only make sense together: a weaker source gives none of them if a stronger gives any.
constexpr std::string_view kDataFlags =
    "--data-path --data-args-path --train-data-path --valid-data-path --test-data-path --mock-data";
constexpr std::string_view kTokenizerFlags =
    "--tokenizer-type --tokenizer-model --vocab-file --merge-file --patch-tokenizer-type";
constexpr std::string_view kLengthFlags = "--train-samples --train-iters --rampup-batch-size";

constexpr std::string_view kOrderFlags =
    "--split --vocab-size --seq-length --seed --global-batch-size --eval-interval --eval-iters "
    "--dataloader-type";
constexpr std::string_view kSearchFlags =
    "--retro-embedder --retro-index-str --retro-query-nprobe --retro-query-ef-search "
    "--retro-query-num-neighbors-query";
constexpr std::string_view kBuildFlags =
    "--retro-gpt-chunk-length --retro-lexical-size --retro-bert-max-chunk-length "
    "--retro-bert-pooling --retro-index-ntrain --retro-index-train-load-fraction "
    "--retro-index-add-load-fraction --retro-query-num-neighbors-save";

/// Those that Megatron also spells --retro-gpt-X, and retro_gpt_X in its files.
constexpr std::string_view kRunFlags =
    "--data-path --split --tokenizer-type --tokenizer-model --vocab-file --merge-file --seq-length "
    "--seed --global-batch-size --train-samples --eval-interval --eval-iters --data-cache-path "
    "--dataloader-type";

bool is_among(std::string_view flag, std::string_view list) {
  return std::ranges::count(split_words(list), flag) > 0;
}

std::string retro_gpt_name(std::string_view flag) {
  return fmt::format("--retro-gpt-{}", flag.substr(2));
}

struct Setting {
  std::string flag;
  Words values;
};
using Settings = std::vector<Setting>;

/// Changes the values of `setting` that are paths.
void relocate(Setting& setting, const std::function<Path(const Path&)>& change) {
  if (find_flag(setting.flag, Command::retro)->type.kind != ValueKind::path) return;
  for (std::string& value : setting.values) {
    const bool is_weight = setting.values.size() > 1 && parse_real(value);
    const bool is_keyword = setting.flag == "--retro-embedder" && value == "lexical";
    const std::optional<hub::Name> name = hub::parse_name(value);
    const bool is_pinned = name && hub::is_commit(name->revision);
    if (!is_weight && !is_keyword && !is_pinned) value = change(value).string();
  }
}

/// Megatron looks for corpora in the project's data folder, and for tokenizers in the project.
void look_in_project(Setting& setting, const Path& root, bool else_here) {
  if (setting.flag == "--data-cache-path") return;
  relocate(setting, [&](const Path& path) {
    const Path inside = setting.flag == "--data-path" ? root / "data" / path : root / path;
    const auto is_there = [](const Path& at) {
      return std::filesystem::exists(at) || find_dataset(at);
    };
    return !is_there(inside) && (else_here || is_there(path)) ? path : inside;
  });
}

std::string word_in(const JsonField& field) {
  try {
    return fmt::format("{}", field.as<double>());
  } catch (const Error&) {
    return field.as<std::string>();
  }
}

/// A string, a number or a list of them.
Words words_in(const JsonField& field) {
  std::vector<JsonField> items{field};
  try {
    items = field.items();
  } catch (const Error&) {
    return {word_in(field)};
  }
  Words words(items.size());
  std::ranges::transform(items, words.begin(), word_in);
  return words;
}

void add_setting(Settings& settings, std::string_view flag, const JsonField& field) {
  Setting setting{std::string(flag), words_in(field)};
  const ValueType& type = find_flag(flag, Command::retro)->type;
  if (std::ssize(setting.values) < type.min_words || std::ssize(setting.values) > type.max_words) {
    field.refuse(fmt::format("it must be a value of {} {}", flag, type.placeholder));
  }
  for (std::string& value : setting.values) {
    ParsedValue parsed = parse_value(type, value);
    if (!parsed.fault.empty()) field.refuse("it " + parsed.fault);
    value = std::move(parsed.canonical);
  }
  settings.push_back(std::move(setting));
}

/// A command line in the making.
class ProjectFlags {
 public:
  ProjectFlags(const Flags& flags, const Log& log)
      : command_(flags.command()),
        words_(flags.words()),
        project_{flags.text("--retro-project-dir")},
        log_(log) {}

  Flags flags() const { return {command_, words_}; }

  void take_retro_gpt_flags() {
    const Flags given = flags();
    if (given.has("--retro-gpt-tokenizer-type")) {
      // In Megatron's scripts these describe the BERT model.
      for (const std::string_view flag : split_words(kTokenizerFlags)) remove(flag);
      remove("--load");
    }
    for (const std::string_view flag : split_words(kRunFlags)) {
      const std::string name = retro_gpt_name(flag);
      if (!given.has(name)) continue;
      Setting setting{std::string(flag), given.list(name)};
      look_in_project(setting, project_.root, true);
      remove(name);
      set(setting);
    }
  }

  void take_config_json() {
    const Path file = project_.root / "config.json";
    Settings defaults;
    for (Setting& setting : read_megatron_file(file)) {
      look_in_project(setting, project_.root, false);
      if (command_ != Command::eval && !is_among(setting.flag, "--data-path --split")) {
        yield_to(setting, file);
      }
      defaults.push_back(std::move(setting));
    }
    fill_in(defaults, file);
  }

  void take_remembered_flags() {
    const Path file = project_.remembered_flags();
    if (!std::filesystem::exists(file)) return;
    const JsonField root = JsonField::read(file);
    retrieval::check_format_version(file, root["format_version"].as<int64_t>());
    Settings settings;
    for (const auto& [flag, values] : root["flags"].members()) {
      if (find_flag(flag, Command::retro) == nullptr) values.refuse("there is no such flag");
      // A model that is only run brings its own tokenizer, which must be checked and not replaced.
      const bool from_model = command_ == Command::eval && is_among(flag, kTokenizerFlags);
      if (from_model || !is_wanted(flag)) continue;
      add_setting(settings, flag, values);
      relocate(settings.back(), [&](const Path& path) { return project_.root / path; });
    }
    fill_in(settings, file);
  }

  void take_args_json() {
    const Path file = project_.root / "args.json";
    fill_in(read_megatron_file(file), file);
  }

 private:
  bool is_given(std::string_view flag) const {
    const FlagSpec* spec = find_flag(flag, command_);
    return std::ranges::any_of(words_, [&](const std::string& word) { return names(word, spec); });
  }

  bool is_any_given(std::string_view list) const {
    return std::ranges::any_of(split_words(list), [&](auto flag) { return is_given(flag); });
  }

  bool names(std::string_view word, const FlagSpec* spec) const {
    return word.starts_with("--") && find_flag(word.substr(0, word.find('=')), command_) == spec;
  }

  /// Fine-tuning and generation have data of their own, and need little of a project.
  bool is_wanted(std::string_view flag) const {
    if (flag == kChunkLength) return true;
    if (!find_flag(flag, command_)->commands.contains(command_)) return false;
    if (is_among(flag, kSearchFlags))
      return command_ != Command::train && command_ != Command::plan;
    return !generates_text(command_) && !is_any_given("--data-folder --dataset");
  }

  Settings read_megatron_file(const Path& file) const {
    if (!std::filesystem::exists(file)) return {};
    const JsonField root = JsonField::read(file);
    std::vector<std::string_view> names = split_words(kRunFlags);
    names.push_back(kChunkLength);
    Settings settings;
    for (const std::string_view flag : names) {
      std::string key = (flag == kChunkLength ? std::string(flag) : retro_gpt_name(flag)).substr(2);
      std::ranges::replace(key, '-', '_');
      const auto field = root.find(key);
      if (field && is_wanted(flag)) add_setting(settings, flag, *field);
    }
    return settings;
  }

  void remove(std::string_view flag) {
    const FlagSpec* spec = find_flag(flag, command_);
    Words kept;
    int values_left = 0;
    for (std::string& word : words_) {
      if (names(word, spec)) {
        values_left = spec->type.max_words - (word.find('=') != word.npos ? 1 : 0);
      } else if (values_left > 0 && !word.starts_with("--")) {
        values_left -= 1;
      } else {
        values_left = 0;
        kept.push_back(std::move(word));
      }
    }
    words_ = std::move(kept);
  }

  void set(const Setting& setting) {
    remove(setting.flag);
    if (setting.flag == "--train-samples") remove("--train-iters");
    words_.push_back(setting.flag);
    words_.insert(words_.end(), setting.values.begin(), setting.values.end());
  }

  /// Makes the command line agree with `setting`.
  void yield_to(const Setting& setting, const Path& file) {
    const Flags given = flags();
    const bool counts_steps = setting.flag == "--train-samples" && given.has("--train-iters");
    const std::string flag = counts_steps ? "--train-iters" : setting.flag;
    if (is_among(flag, kTokenizerFlags) && is_any_given(kTokenizerFlags)) set(setting);
    if (!given.has(flag) || (!counts_steps && given.list(flag) == setting.values)) return;
    log_.warn("{} is {}, but {} makes the run's {} {}; the file wins", flag, given.text(flag),
              file.string(), setting.flag, join_words(setting.values));
    set(setting);
    if (flag == "--seq-length" &&
        given.integer("--max-position-embeddings") == given.integer(flag)) {
      set({"--max-position-embeddings", setting.values});
    }
  }

  bool has_room_for(std::string_view flag) const {
    for (const std::string_view group : {kDataFlags, kTokenizerFlags, kLengthFlags}) {
      if (is_among(flag, group)) return !is_any_given(group);
    }
    if (flag == "--vocab-size" && is_any_given(kTokenizerFlags)) return false;
    // `eval` measures all of the data that it is given.
    const bool splits = !is_any_given(kDataFlags) ||
                        (command_ != Command::eval && is_any_given("--data-path --data-args-path"));
    return !is_given(flag) && (flag != "--split" || splits);
  }

  void fill_in(Settings settings, const Path& file) {
    std::erase_if(settings, [&](const Setting& setting) { return !has_room_for(setting.flag); });
    std::string added;
    for (const Setting& setting : settings) {
      set(setting);
      added += fmt::format(" {} {}", setting.flag, join_words(setting.values));
    }
    if (!added.empty()) log_.info("from {}:{}", file.string(), added);
  }

  Command command_;
  Words words_;
  retrieval::Project project_;
  const Log& log_;
};

}  // namespace

Flags with_project_flags(const Flags& flags, const Log& log) {
  if (!flags.has("--retro-project-dir")) return flags;
  ProjectFlags line(flags, log);
  line.take_retro_gpt_flags();
  line.take_config_json();
  line.take_remembered_flags();
  line.take_args_json();
  return line.flags();
}

void remember_project_flags(const Flags& flags) {
  const retrieval::Project project{flags.text("--retro-project-dir")};
  OrderedJson members = OrderedJson::object();
  for (const std::string_view list :
       {kDataFlags, kTokenizerFlags, kLengthFlags, kOrderFlags, kSearchFlags, kBuildFlags}) {
    for (const std::string_view flag : split_words(list)) {
      if (!flags.has(flag)) continue;
      Setting setting{std::string(flag), flags.list(flag)};
      if (is_among(flag, "--tokenizer-model --retro-embedder")) {
        if (auto name = pinned_name(flag, flags.text(flag), flags)) setting.values = {*name};
      }
      relocate(setting, [&](const Path& path) { return project.portable(path); });
      members[std::string(flag)] = setting.values;
    }
  }
  const OrderedJson json{{"format_version", retrieval::kFormatVersion}, {"flags", members}};
  write_file_atomically(project.remembered_flags(), json_text(json, JsonSpacing::lines) + "\n");
}

}  // namespace bevatron
