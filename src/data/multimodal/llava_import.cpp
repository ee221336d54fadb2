#include "data/multimodal/llava_import.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "data/energon/catalog.h"
#include "data/energon/dataset_builder.h"
#include "data/energon/fields.h"
#include "data/images/decode.h"
#include "data/multimodal/markers.h"
#include "data/rows/inputs.h"
#include "data/rows/row_file.h"

namespace bevatron {
namespace {

constexpr int64_t kNamedRecords = 20;
constexpr std::array kRoleNames{"system", "human", "gpt"};  // In the order of Role.

struct Record {
  Json id;
  Conversation turns;
  std::vector<std::string> image_names;
};

/// The first of two spellings that has a value, or null.
Json either(const Json& record, const char* key, const char* other) {
  Json value = record.value(key, Json());
  return value.is_null() ? record.value(other, Json()) : value;
}

Record parse_record(std::string_view text) {
  const Json fields = parse_json(text, "it");
  if (!fields.is_object()) fail("it is not an object");
  const Json turns = either(fields, "conversations", "messages");
  if (turns.is_null()) fail(R"(it has no "conversations")");
  Record record{fields.value("id", Json()), conversation_of(turns)};
  for (const Json& name : either(fields, "image", "images")) {  // A lone value is a range of one.
    std::string file = text_of(name, "image");
    if (!file.empty()) record.image_names.push_back(std::move(file));
  }
  return record;
}

class Importer {
 public:
  Importer(const LlavaImport& config, const Log& log)
      : config_(config), log_(log), builder_(config.output, config.overwrite) {}

  void read(const Path& file) {
    const RowOptions options;
    const std::unique_ptr<RowFile> reader = open_rows(file, options);
    while (const std::unique_ptr<RowChunk> chunk = reader->next()) {
      if (chunk->form() == RowForm::text) {
        fail(R"({} is neither a JSON array nor JSON Lines of records with "conversations")",
             file.string());
      }
      for (int64_t row = 0; row < chunk->size(); ++row) {
        const RowPlace at = chunk->place(row);
        const std::string place =
            at.line > 0 ? fmt::format("the record at {}:{}", input_name(file), at.line) : at.text();
        add(parsed(chunk->json(row), place), place);
      }
    }
  }

  void finish() {
    if (written() + left_out_ == 0) fail("--input has no records");
    if (left_out_ > written()) {
      fail("{} of {} records cannot be used, so nothing is written. The first is {}",
           format_count(left_out_), format_count(left_out_ + written()), first_fault_);
    }
    builder_.finish();
    if (left_out_ > 0) log_.warn("left out {} records", format_count(left_out_));
    log_.info("wrote {} samples with {} images to {}: train {}, val {}, test {}",
              format_count(written()), format_count(images_), config_.output.string(),
              format_count(counts_[0]), format_count(counts_[1]), format_count(counts_[2]));
  }

 private:
  static Record parsed(std::string_view text, const std::string& place) {
    try {
      return parse_record(text);
    } catch (const Error& error) {
      fail("{}: {}", place, error.what());
    }
  }

  int64_t written() const { return std::accumulate(counts_.begin(), counts_.end(), int64_t{0}); }

  void add(const Record& record, const std::string& place) {
    TarSample sample;
    try {
      sample = pack(record);
    } catch (const Error& error) {
      const std::string fault = fmt::format("{}: {}", place, error.what());
      if (++left_out_ == 1) first_fault_ = fault;
      if (left_out_ <= kNamedRecords) log_.warn("left out {}", fault);
      return;
    }
    const size_t split = neediest_split();
    builder_.add(split, sample);
    ++counts_[split];
    images_ += std::ssize(record.image_names);
  }

  TarSample pack(const Record& record) const {
    Conversation placed = record.turns;
    place_images(placed, record.image_names.size());
    Json turns = Json::array();
    for (const ChatTurn& turn : record.turns) {
      turns.push_back(
          {{"from", kRoleNames[static_cast<size_t>(turn.role)]}, {"value", turn.content}});
    }
    const Json fields{{"id", record.id}, {"image", record.image_names}, {"conversations", turns}};
    // Named by its place among the records, so that a message about it leads back to the input.
    TarSample sample{fmt::format("{:09}", written() + left_out_), {{"json", fields.dump()}}};
    int64_t bytes = 0;
    for (const std::string& name : record.image_names) {
      const Path path = config_.image_folder / name;
      std::string contents = read_file(path, kMaxTarSampleBytes / 2 - bytes);
      const auto extension = image_extension(contents);
      if (!extension) fail("{} is not a JPEG, PNG or WebP image", path.string());
      bytes += std::ssize(contents);
      sample.members.push_back(
          {fmt::format("{}.{}", sample.members.size() - 1, *extension), std::move(contents)});
    }
    return sample;
  }

  /// The split that is furthest behind its share.
  size_t neediest_split() const {
    const double sum = std::accumulate(config_.split.begin(), config_.split.end(), 0.0);
    PerPart<double> lacks{};
    for (size_t split = 0; split < lacks.size(); ++split) {
      lacks[split] = config_.split[split] / sum * static_cast<double>(written() + 1) -
                     static_cast<double>(counts_[split]);
    }
    return std::ranges::max_element(lacks) - lacks.begin();
  }

  const LlavaImport& config_;
  const Log& log_;
  DatasetBuilder builder_;
  PerPart<int64_t> counts_{};
  int64_t images_ = 0;
  int64_t left_out_ = 0;
  std::string first_fault_;
};

}  // namespace

void import_llava(const LlavaImport& config, const Log& log) {
  if (std::error_code ignored; !is_directory(config.image_folder, ignored)) {
    fail("--image-folder {} is not a folder", config.image_folder.string());
  }
  Importer importer(config, log);
  for (const Path& input : config.inputs) importer.read(input);
  importer.finish();
}

}  // namespace bevatron
