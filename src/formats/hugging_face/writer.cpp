#include "formats/hugging_face/writer.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <iterator>

#include "checkpoint/folders.h"
#include "checkpoint/safetensors.h"
#include "formats/foreign/differences.h"
#include "formats/foreign/file_matrix.h"
#include "formats/hugging_face/carried_export.h"
#include "formats/hugging_face/image_token_writer.h"
#include "formats/hugging_face/kept_config.h"
#include "formats/hugging_face/tensors.h"
#include "formats/hugging_face/tokenizer_writer.h"
#include "formats/hugging_face/vision.h"
#include "formats/image_format_copy.h"
#include "formats/template_copy.h"
#include "models/options.h"
#include "models/vision/presets.h"
#include "models/vision/tensors.h"
#include "tensor/host.h"

namespace bevatron::hugging_face {
namespace {

bool is_module(const std::string& name, std::string_view module) {
  return name.find(module) != name.npos;
}

/// Gives each query head a copy of the key or value head that it shares in `model`.
void repeat_kv_heads(ForeignTensor& tensor, const ModelSpec& model) {
  std::vector<ForeignTensor::Segment> segments;
  for (const auto& [name, area] : tensor.segments) {
    if (!is_module(name, "attention.key") && !is_module(name, "attention.value")) {
      segments.push_back({name, area});
      continue;
    }
    for (int64_t head = 0; head < model.heads; ++head) {
      const int64_t group = head / (model.heads / model.kv_groups);
      segments.push_back({name, {group * model.head_size, 0, {model.head_size, area.shape.cols}}});
    }
  }
  tensor.segments = std::move(segments);
}

/// Moves each head's rotary pair (2j, 2j + 1) to (j, j + half). Scores are sums over channels, so
/// they stay as they were if queries and keys both move.
void split_rotary_pairs(const Tensor& values, int64_t head_size) {
  const Tensor before = Tensor::on_host(values.dtype(), {head_size, values.cols()});
  for (int64_t first = 0; first < values.rows(); first += head_size) {
    copy_on_host(values.slice_rows(first, head_size), before);
    for (int64_t channel = 0; channel < head_size; ++channel) {
      copy_on_host(before.slice_rows(channel, 1),
                   values.slice_rows(first + channel / 2 + channel % 2 * (head_size / 2), 1));
    }
  }
}

/// Turns the tensors of one model into those of its nearest_config.
class Exporter {
 public:
  Exporter(const Checkpoint& source, const ModelSpec& model, const ModelSpec& target,
           std::optional<DType> dtype)
      : source_(source),
        model_(model),
        adds_one_(model.norm.zero_centered && !target.norm.zero_centered),
        splits_pairs_(model.positions == PositionKind::rotary && model.rotary.interleaved &&
                      !target.rotary.interleaved),
        dtype_(dtype) {}

  SafetensorsEntry entry_of(const ForeignTensor& tensor) const {
    if (is_buffer(tensor.segments.front().name))
      return {tensor.name, DType::f32, tensor.stored_dims()};
    // A 16-bit type would round away most of what a zero-centred gain holds.
    const DType dtype = needs_one_added(tensor)
                            ? dtype_.value_or(DType::f32)
                            : export_dtype(source_, tensor, dtype_ ? dtype_ : first_dtype(tensor));
    return {tensor.name, dtype, tensor.stored_dims()};
  }

  void write(const ForeignTensor& tensor, SafetensorsWriter& writer) {
    const DType dtype = entry_of(tensor).dtype;
    if (tensor.shape.count() == 0) return;
    if (tensor.turned_matrices > 0) {
      for (int64_t index = 0; index < tensor.turned_matrices; ++index) {
        write_transposed(with_rows_alternating(tensor.turned_matrix(index), dtype), writer);
      }
    } else if (needs_one_added(tensor)) {
      const Tensor gain = with_pairs_split(tensor, DType::f32);
      for (float& value : gain.values<float>()) value += 1;
      const Tensor stored = run_.take(dtype, gain.shape());
      copy_on_host(gain, stored);
      writer.append(stored);
    } else if (std::ranges::any_of(tensor.segments, [&](const auto& part) {
                 return needs_pairs_split(part.name);
               })) {
      writer.append(with_pairs_split(tensor, dtype));
    } else if (tensor.transposed) {
      write_transposed(whole(tensor, dtype), writer);
    } else {
      stream_rows(source_, tensor, dtype, [&](const Tensor& run) { writer.append(run); });
    }
  }

 private:
  /// The type that it came in, before a native checkpoint widened it.
  std::optional<DType> first_dtype(const ForeignTensor& tensor) const {
    const CheckpointInfo& info = source_.info();
    if (info.format != CheckpointFormat::native || !info.heritage) return std::nullopt;
    const auto other = info.heritage->other_dtypes.find(tensor.segments.front().name);
    return other != info.heritage->other_dtypes.end() ? other->second : info.heritage->dtype;
  }

  bool needs_one_added(const ForeignTensor& tensor) const {
    const std::string& name = tensor.segments.front().name;
    return adds_one_ && name.ends_with("norm.weight") && !is_vision_tensor(name);
  }

  /// That includes the gains of query_norm and key_norm, which have a row for each channel of a
  /// head.
  bool needs_pairs_split(const std::string& name) const {
    return splits_pairs_ && !is_vision_tensor(name) &&
           (is_module(name, "attention.query") || is_module(name, "attention.key"));
  }

  Tensor whole(const ForeignTensor& tensor, DType dtype) {
    Tensor values = whole_.take(dtype, tensor.shape);
    read_whole(source_, tensor, values);
    return values;
  }

  /// A fused tensor also has rows that no position turns, and those stay where they are.
  Tensor with_pairs_split(const ForeignTensor& tensor, DType dtype) {
    Tensor values = whole(tensor, dtype);
    int64_t row = 0;
    for (const auto& [name, area] : tensor.segments) {
      if (needs_pairs_split(name))
        split_rotary_pairs(values.slice_rows(row, area.shape.rows), model_.head_size);
      row += area.shape.rows;
    }
    return values;
  }

  Tensor with_rows_alternating(const ForeignTensor& tensor, DType dtype) {
    const Tensor stacked = whole(tensor, dtype);
    const int64_t parts = std::ssize(tensor.segments);
    const Shape part{stacked.rows() / parts, stacked.cols()};
    const Tensor side_by_side = alternating_.take(dtype, {part.rows, parts * part.cols});
    for (int64_t i = 0; i < parts; ++i) {
      copy_on_host(stacked.slice_rows(i * part.rows, part.rows),
                   side_by_side.slice_cols(i * part.cols, part.cols));
    }
    return side_by_side.reshape(stacked.shape());
  }

  void write_transposed(const Tensor& values, SafetensorsWriter& writer) {
    const int64_t step = rows_per_run({values.cols(), values.rows()}, values.dtype());
    for (int64_t col = 0; col < values.cols(); col += step) {
      const Tensor columns = values.slice_cols(col, std::min(step, values.cols() - col));
      const Tensor rows = run_.take(values.dtype(), {columns.cols(), columns.rows()});
      transpose_on_host(columns, rows);
      writer.append(rows);
    }
  }

  const Checkpoint& source_;
  ModelSpec model_;
  bool adds_one_;  ///< To the gains of the norms.
  bool splits_pairs_;
  std::optional<DType> dtype_;
  RunBuffer whole_;
  RunBuffer alternating_;
  RunBuffer run_;
};

void write_json(const Path& file, const OrderedJson& json) {
  write_durably(file, json_text(json, JsonSpacing::lines) + '\n');
}

void write_weights(Exporter& exporter, const std::vector<ForeignTensor>& tensors,
                   const CarriedExport& carried, const Path& folder, int64_t max_shard_bytes) {
  std::vector<SafetensorsEntry> entries;
  entries.reserve(tensors.size());
  for (const ForeignTensor& tensor : tensors) entries.push_back(exporter.entry_of(tensor));
  std::ranges::move(carried.entries(), std::back_inserter(entries));
  std::vector<std::vector<SafetensorsEntry>> shards(1);
  int64_t shard_bytes = 0;
  int64_t total_bytes = 0;
  for (const SafetensorsEntry& entry : entries) {
    if (shard_bytes > 0 && shard_bytes + entry.byte_count() > max_shard_bytes) {
      shards.emplace_back();
      shard_bytes = 0;
    }
    shards.back().push_back(entry);
    shard_bytes += entry.byte_count();
    total_bytes += entry.byte_count();
  }

  std::map<std::string, std::string> weight_map;
  auto tensor = tensors.begin();
  size_t other = 0;
  for (size_t index = 0; index < shards.size(); ++index) {
    const std::string file = shards.size() == 1 ? "model.safetensors"
                                                : fmt::format("model-{:05}-of-{:05}.safetensors",
                                                              index + 1, shards.size());
    SafetensorsWriter writer(folder / file, shards[index], {{"format", "pt"}});
    for (const SafetensorsEntry& entry : shards[index]) {
      if (tensor != tensors.end()) {
        exporter.write(*tensor++, writer);
      } else {
        carried.write(other++, writer);
      }
      weight_map.emplace(entry.name, file);
    }
    writer.finish();
  }
  if (shards.size() == 1) return;
  write_json(folder / "model.safetensors.index.json",
             {{"metadata", {{"total_size", total_bytes}}}, {"weight_map", weight_map}});
}

void find_image_differences(const ModelConfig& config, const ImageFormat& format,
                            Differences& differences) {
  const std::optional<NormOptions>& norm = config.model.vision.value().projector.norm;
  if (norm && norm->epsilon != kTorchNormEpsilon) {
    differences.push_back(
        fmt::format("the projector's norm has epsilon {}, but in this layout it is always {}",
                    norm->epsilon, kTorchNormEpsilon));
  }
  const Tiling& tiling = format.tiling;
  const bool llava = config.layout == VisionLayout::llava;
  if (!llava && config.layout != VisionLayout::internvl) return;  // The others have no processor.
  // InternVL's processor follows several tiles with a thumbnail, and never crops.
  const bool tiles_alike =
      tiling.max_tiles == 1 ? llava || !tiling.center_crop : !llava && tiling.thumbnail;
  if (format.tile_tags || !tiles_alike) {
    differences.emplace_back(
        "transformers' processor does not tile and tag images as this model was trained; the "
        "export's image_format.json says how");
  }
}

/// Hardly a family with experts, or with norms on queries and keys, has biases in its MLP, but an
/// export to Megatron adds some of zero beside those of attention.
ModelSpec without_added_biases(const Checkpoint& source, ModelSpec model) {
  if (!model.linear_bias || !(model.qk_norm || model.wide_qk_norm || model.has_experts()))
    return model;
  bool all_zero = true;
  for (const auto& [name, shape] : logical_tensors(model)) {
    if (is_vision_tensor(name) || !is_module(name, ".mlp.") || !name.ends_with(".bias")) continue;
    ForeignTensor bias{.name = name, .vector = true};
    bias.stack(name, {0, 0, shape});
    stream_rows(source, bias, DType::f32, [&](const Tensor& run) {
      for (const float value : run.values<float>()) all_zero = all_zero && value == 0;
    });
    if (!all_zero) return model;
  }
  if (model.has_output_bias()) model.output_bias = OutputBias::present;
  model.linear_bias = model.mixture.router_bias = false;
  simplify_options(model);
  return model;
}

/// Appends the mean row to the tensors that have one for each id.
void add_vocabulary_row(ModelConfig& config, std::vector<ForeignTensor>& tensors) {
  ++config.model.vocab_size;
  for (ForeignTensor& tensor : tensors) {
    if (!has_vocabulary_rows(tensor.segments.front().name)) continue;
    tensor.averaged = tensor.segments.front();
    ++tensor.shape.rows;
  }
}

/// Puts the decoder's tensors where they were in the source, and returns those that were beside
/// them.
CarriedExport restore_surroundings(const CheckpointInfo& info, const ModelConfig& config,
                                   std::vector<ForeignTensor>& tensors, const Path& folder,
                                   const Log& log) {
  if (!info.heritage || (info.heritage->tensors.empty() && config.wrapper == nullptr)) return {};
  const Heritage& heritage = *info.heritage;
  const bool was_wrapped = find_wrapper(source_type(heritage)) != nullptr;
  if (was_wrapped ? config.wrapper == nullptr : model_type(config) != info.family) {
    log.warn("the model is no longer of the kind that it came as, so {} and the like are left out",
             heritage.tensors.front().entry.name);
    return {};
  }
  for (ForeignTensor& tensor : tensors)
    tensor.name = name_in_wrapper(tensor.name, heritage.body_prefix);
  for (const auto& [name, contents] : heritage.files) {
    if (name != kConfigName && name != kGenerationConfig) write_durably(folder / name, contents);
  }
  return CarriedExport(heritage);
}

}  // namespace

FittedExport fit_export(const Checkpoint& source, const CheckpointInfo& info,
                        const ConvertOptions& options, const Log& log) {
  Differences differences;
  ModelConfig config = fitted_to_tokenizer(
      nearest_config(without_added_biases(source, info.model), info.family), info.tokenizer);
  if (info.heritage) {
    config.wrapper = wrapper_to_keep(*info.heritage, config);
    config.other_names = info.heritage->other_names;
  }
  std::optional<ImageFormat> images;
  if (config.model.vision) {
    images = info.image_format.value_or(standard_image_format(*config.model.vision));
    find_image_differences(config, *images, differences);
  }
  settle_differences(differences, options, log);
  return {std::move(config), std::move(images)};
}

void write(const Checkpoint& source, const CheckpointInfo& info, const Path& folder,
           const ConvertOptions& options, const Log& log) {
  FittedExport fitted = fit_export(source, info, options, log);
  ModelConfig& config = fitted.config;
  const std::optional<ImageFormat>& images = fitted.images;
  std::vector<ForeignTensor> tensors = model_tensors(config);
  if (config.model.kv_groups != info.model.kv_groups) {
    for (ForeignTensor& tensor : tensors) repeat_kv_heads(tensor, info.model);
  }
  std::ranges::move(empty_tensors(config), std::back_inserter(tensors));
  const DeclaredIds ids = write_tokenizer(info, config, folder, log);
  if (info.chat_template) write_template_copy(*info.chat_template, folder);
  const int32_t image_id = images ? provide_image_token(info, config.layout, folder, log) : 0;
  if (image_id == config.model.vocab_size) add_vocabulary_row(config, tensors);
  if (images) {
    for (ForeignTensor& tensor : tensors) tensor.name.insert(0, kDecoderPrefix);
    for (ForeignTensor& tensor : vision_model_tensors(config)) tensors.push_back(std::move(tensor));
    write_image_format_copy(*images, folder);
    write_processor(config, *images, folder);
  }
  if (images &&
      (config.layout == VisionLayout::internvl_chat || config.layout == VisionLayout::nvlm)) {
    log.info("transformers has no class for this layout; it needs the model's published code.");
  }
  Exporter exporter(source, info.model, config.model, options.dtype);
  const CarriedExport carried = restore_surroundings(info, config, tensors, folder, log);
  write_weights(exporter, tensors, carried, folder, options.max_shard_bytes);
  const DType dtype = exporter.entry_of(tensors.front()).dtype;
  OrderedJson json = config_json(config, dtype, ids);
  if (info.heritage && !images) json = with_kept_keys(json, config, *info.heritage);
  if (config.family->has_draft_layers && carried.entries().empty() &&
      !json.contains("num_mtp_layers")) {
    json.emplace("num_nextn_predict_layers", 0);
  }
  if (images) json = vision_config_json(config, json, image_id);
  if (config.model.mixture.balancing.capacity > 0) {
    log.info(
        "transformers gives experts no capacity, so it drops no token, as in generation here.");
  }
  if (info.training && info.heritage && !options.dtype && dtype != DType::f32) {
    log.info("The weights are rounded to {}, as the model came; --dtype fp32 keeps them exact.",
             name_of(dtype));
  }
  write_json(folder / kConfigName, json);
  if (info.training) log.info("A Hugging Face folder holds only weights, not the training state.");
}

}  // namespace bevatron::hugging_face
