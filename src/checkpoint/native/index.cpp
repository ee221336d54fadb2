#include "checkpoint/native/index.h"

#include <nlohmann/json.hpp>

#include <array>
#include <map>

#include "base/numbers.h"
#include "checkpoint/folders.h"
#include "checkpoint/native/checksum.h"
#include "checkpoint/native/fields.h"
#include "checkpoint/native/heritage_folder.h"
#include "checkpoint/settings.h"
#include "models/options.h"

namespace bevatron {
namespace {

constexpr std::string_view kTokenizerFolder = "tokenizer";
/// Every version of the index starts with this and the checksum of all that follows its digits.
constexpr std::string_view kOpening = "{\n  \"checksum\": \"";

Shape parse_pair(const JsonField& field) {
  const std::vector<JsonField> items = field.items();
  if (items.size() != 2) field.refuse("it must be [rows, columns]");
  const std::array sizes{items[0].as<int64_t>(), items[1].as<int64_t>()};
  if (!element_count(sizes)) field.refuse("no tensor is that large");
  return {sizes[0], sizes[1]};
}

StoredPiece parse_piece(const JsonField& fields) {
  fields.expect_only(
      {"tensor", "logical_shape", "dtype", "origin", "shape", "offset", "block_rows", "checksums"});
  const Shape origin = parse_pair(fields["origin"]);
  StoredPiece piece{.name = fields["tensor"].as<std::string>(),
                    .logical_shape = parse_pair(fields["logical_shape"]),
                    .dtype = parse_dtype(fields["dtype"]),
                    .area = {origin.rows, origin.cols, parse_pair(fields["shape"])},
                    .offset = fields["offset"].integer_in(0, kMaxElements),
                    .block_rows = fields["block_rows"].integer_in(1, kMaxElements)};
  piece.checksums =
      parse_checksums(fields["checksums"], ceil_div(piece.area.shape.rows, piece.block_rows));
  return piece;
}

void check_coverage(const std::vector<ShardRecord>& shards, const Path& folder) {
  std::map<std::string_view, std::vector<const StoredPiece*>> tensors;
  for (const ShardRecord& shard : shards) {
    for (const StoredPiece& piece : shard.pieces) tensors[piece.name].push_back(&piece);
  }
  for (const auto& [name, pieces] : tensors) {
    const StoredPiece& first = *pieces.front();
    std::vector<Rectangle> areas;
    for (const StoredPiece* piece : pieces) {
      if (piece->logical_shape != first.logical_shape || piece->dtype != first.dtype) {
        fail("{}: the pieces of {} disagree on its shape or type", folder.string(), name);
      }
      areas.push_back(piece->area);
    }
    if (!covers_once(areas, first.logical_shape)) {
      fail("{}: the pieces of {} do not cover its {} exactly once", folder.string(), name,
           format_shape(first.logical_shape));
    }
  }
}

OrderedJson write_tokenizer(const TokenizerCopy& tokenizer, const Path& folder) {
  if (!tokenizer.files.empty()) {
    create_folder(folder / kTokenizerFolder);
    tokenizer.write_to(folder / kTokenizerFolder);
  }
  std::vector<OrderedJson> files;
  files.reserve(tokenizer.files.size());
  for (const auto& [name, contents] : tokenizer.files) {
    files.push_back({{"file", name}, {"checksum", checksum_text(checksum_of(contents))}});
  }
  return {{"kind", setting_name(tokenizer.kind)},
          {"null_vocab_size", tokenizer.null_vocab_size},
          {"files", files}};
}

TokenizerSpec read_tokenizer(const JsonField& fields, const Path& folder) {
  for (const JsonField& entry : fields["files"].items()) {
    const Path file =
        folder / kTokenizerFolder / parse_file_name(entry["file"], "additional_chat_templates/");
    if (checksum_of(read_file(file, kMaxTokenizerFileBytes)) !=
        parse_checksums(entry["checksum"], 1)[0]) {
      fail("{} is damaged: it does not match its checksum", file.string());
    }
  }
  const TokenizerCopy tokenizer{parse_tokenizer_kind(fields["kind"]),
                                fields["null_vocab_size"].as<int64_t>()};
  return tokenizer.spec_in(folder / kTokenizerFolder);
}

OrderedJson declared_json(const DeclaredIds& ids) {
  if (ids == DeclaredIds()) return {};
  const auto id = [](std::optional<int32_t> value) {
    return value ? OrderedJson(*value) : OrderedJson();
  };
  return {{"bos", id(ids.bos)}, {"pad", id(ids.pad)}, {"ends", ids.ends}, {"stops", ids.stops}};
}

DeclaredIds parse_declared(const JsonField& fields) {
  fields.expect_only({"bos", "pad", "ends", "stops"});
  const auto id = [](const JsonField& field) {
    return static_cast<int32_t>(field.integer_in(0, INT32_MAX));
  };
  DeclaredIds ids;
  if (const auto bos = fields.find("bos")) ids.bos = id(*bos);
  if (const auto pad = fields.find("pad")) ids.pad = id(*pad);
  for (const JsonField& end : fields["ends"].items()) ids.ends.push_back(id(end));
  for (const JsonField& stop : fields["stops"].items()) ids.stops.push_back(id(stop));
  return ids;
}

int64_t version_for(const CheckpointInfo& info) {
  if (info.training && info.training->data) return kFormatVersion;
  if (info.image_format && info.image_format->resizing) return kFormatVersion;
  if (!set_options(info.model).empty() || info.model.activation > Activation::quick_gelu)
    return kFormatVersion;
  if (info.image_format && info.image_format->chat_template.jinja) return kFormatVersion;
  if (info.chat_template && info.chat_template->jinja) return kFormatVersion;
  if (info.declared_ids != DeclaredIds() || !info.family.empty()) return kFormatVersion;
  if (info.tokenizer && info.tokenizer->kind >= TokenizerKind::transformers) return kFormatVersion;
  return info.model.vision || info.model.retro ? 2 : 1;
}

std::string seal_of(std::string_view text) {
  return checksum_text(checksum_of(text.substr(kOpening.size() + kChecksumDigits)));
}

/// The content of an index that is intact and of a version that we know.
JsonField unseal(const Path& file) {
  if (!is_present(file)) fail<DamagedCheckpoint>("{} is missing", file.string());
  constexpr int64_t kMaxIndexBytes = int64_t{1} << 30;  // It lists every rank's pieces.
  const std::string text = read_file(file, kMaxIndexBytes);
  const bool intact = text.starts_with(kOpening) &&
                      text.size() > kOpening.size() + kChecksumDigits &&
                      text.substr(kOpening.size(), kChecksumDigits) == seal_of(text);
  JsonField fields =
      treating_errors_as_damage([&] { return JsonField::parse(text, file.string()); });
  const auto version =
      treating_errors_as_damage([&] { return fields["format_version"].as<int64_t>(); });
  const std::string too_new = fmt::format(
      "has format version {}, but this bevatron reads versions up to {}; use a newer bevatron",
      version, kFormatVersion);
  if (!intact) {
    fail<DamagedCheckpoint>("{} is damaged: it does not match its checksum{}", file.string(),
                            version > kFormatVersion ? ". It also " + too_new : "");
  }
  if (version > kFormatVersion) fail("{} {}", file.string(), too_new);
  return fields;
}

}  // namespace

OrderedJson shard_json(const ShardRecord& shard) {
  std::vector<OrderedJson> pieces;
  for (const StoredPiece& piece : shard.pieces) {
    std::string checksums;
    for (const uint64_t checksum : piece.checksums) checksums += checksum_text(checksum);
    pieces.push_back({{"tensor", piece.name},
                      {"logical_shape", {piece.logical_shape.rows, piece.logical_shape.cols}},
                      {"dtype", name_of(piece.dtype)},
                      {"origin", {piece.area.row, piece.area.col}},
                      {"shape", {piece.area.shape.rows, piece.area.shape.cols}},
                      {"offset", piece.offset},
                      {"block_rows", piece.block_rows},
                      {"checksums", checksums}});
  }
  return {{"file", shard.file},
          {"bytes", shard.bytes},
          {"header_bytes", shard.header_bytes},
          {"header_checksum", checksum_text(shard.header_checksum)},
          {"pieces", pieces}};
}

ShardRecord parse_shard(const JsonField& fields) {
  fields.expect_only({"file", "bytes", "header_bytes", "header_checksum", "pieces"});
  ShardRecord shard{.file = parse_file_name(fields["file"]),
                    .bytes = fields["bytes"].integer_in(0, kMaxElements),
                    .header_checksum = parse_checksums(fields["header_checksum"], 1)[0]};
  shard.header_bytes = fields["header_bytes"].integer_in(0, shard.bytes);
  for (const JsonField& entry : fields["pieces"].items()) {
    const StoredPiece& piece = shard.pieces.emplace_back(parse_piece(entry));
    if (piece.offset + piece.area.shape.count() * size_of(piece.dtype) > shard.bytes) {
      entry.refuse("it must lie inside its shard");
    }
  }
  return shard;
}

void write_index(const Path& folder, const CheckpointInfo& info,
                 const std::optional<TokenizerCopy>& tokenizer,
                 const std::vector<ShardRecord>& shards, CarriedTensors* held) {
  check_coverage(shards, folder);
  OrderedJson heritage;
  if (info.heritage) {
    CarriedTensors opened(held != nullptr ? std::vector<CarriedTensor>() : info.heritage->tensors);
    heritage = write_heritage(*info.heritage, held != nullptr ? *held : opened, folder);
  }
  std::vector<OrderedJson> records;
  records.reserve(shards.size());
  for (const ShardRecord& shard : shards) records.push_back(shard_json(shard));
  const OrderedJson index{
      {"checksum", checksum_text(0)},
      {"format_version", version_for(info)},
      {"model", settings_json(info.model)},
      {"vocab_may_be_padded", info.vocab_may_be_padded},
      {"training", info.training ? settings_json(*info.training) : OrderedJson()},
      {"tokenizer", tokenizer ? write_tokenizer(*tokenizer, folder) : OrderedJson()},
      {"family", info.family.empty() ? OrderedJson() : OrderedJson(info.family)},
      {"heritage", heritage},
      {"declared_ids", declared_json(info.declared_ids)},
      {"chat_template", info.chat_template ? settings_json(*info.chat_template) : OrderedJson()},
      {"image_format", info.image_format ? settings_json(*info.image_format) : OrderedJson()},
      {"shards", records}};
  std::string text = json_text(index, JsonSpacing::lines) + '\n';
  text.replace(kOpening.size(), kChecksumDigits, seal_of(text));
  write_durably(folder / kIndexName, text);
  sync_folder(folder);
}

NativeIndex read_index(const Path& folder) {
  const JsonField fields = unseal(folder / kIndexName);
  fields.expect_only({"checksum", "format_version", "model", "vocab_may_be_padded", "training",
                      "tokenizer", "family", "heritage", "declared_ids", "chat_template",
                      "image_format", "shards"});
  NativeIndex index;
  index.info.folder = folder;
  index.info.model = parse_model(fields["model"]);
  check_model_sizes(index.info.model, folder / kIndexName);
  index.info.vocab_may_be_padded = fields["vocab_may_be_padded"].as<bool>();
  if (const auto training = fields.find("training")) {
    TrainingState& state = index.info.training.emplace(parse_training_state(*training));
    if (!state.per_token_loss && !state.flags.empty()) {  // As versions 1 and 2 decided it.
      state.per_token_loss = index.info.model.vision ||
                             std::ranges::count(state.flags, "--calculate-per-token-loss") > 0;
    }
  }
  if (const auto tokenizer = fields.find("tokenizer")) {
    tokenizer->expect_only({"kind", "null_vocab_size", "files"});
    index.info.tokenizer =
        treating_errors_as_damage([&] { return read_tokenizer(*tokenizer, folder); });
  }
  index.info.family = fields.get<std::string>("family", "");
  if (const auto heritage = fields.find("heritage")) {
    heritage->expect_only(
        {"files", "dtype", "other_dtypes", "body_prefix", "other_names", "tensors"});
    index.info.heritage = std::make_shared<Heritage>(
        treating_errors_as_damage([&] { return read_heritage(*heritage, folder); }));
  }
  if (const auto ids = fields.find("declared_ids")) index.info.declared_ids = parse_declared(*ids);
  if (const auto format = fields.find("chat_template")) {
    index.info.chat_template = parse_chat_template(*format);
  }
  if (const auto format = fields.find("image_format")) {
    index.info.image_format = parse_image_format(*format);
  }
  for (const JsonField& shard : fields["shards"].items()) {
    index.shards.push_back(parse_shard(shard));
  }
  check_coverage(index.shards, folder);
  return index;
}

}  // namespace bevatron
