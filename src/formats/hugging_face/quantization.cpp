#include "formats/hugging_face/quantization.h"

#include <fmt/ranges.h>

#include "formats/foreign/packed_matrix.h"

namespace bevatron::hugging_face {
namespace {

constexpr std::string_view kFp8Scales = "_scale_inv";
constexpr std::string_view kMxCodes = "_blocks";
constexpr std::string_view kMxScales = "_scales";
constexpr int64_t kMxBlock = 32;

std::string without_ending(const std::string& name, std::string_view ending) {
  return name.substr(0, name.size() - ending.size());
}

PackedMatrix::Array array_of(const CarriedTensor& tensor) {
  return {tensor.file, tensor.entry.offset, tensor.entry.dtype};
}

[[noreturn]] void refuse_tensor(const CarriedTensor& tensor, std::string_view requirement) {
  fail("{}: {} is {} of shape [{}], but {}", tensor.file.string(), tensor.entry.name,
       name_of(tensor.entry.dtype), fmt::join(tensor.entry.dims, ", "), requirement);
}

std::optional<Shape> read_block(const JsonField& settings) {
  constexpr const char* kKey = "weight_block_size";
  if (!settings.has(kKey)) return Shape{128, 128};
  const auto field = settings.find(kKey);
  if (!field) return std::nullopt;
  const std::vector<JsonField> sizes = field->items();
  if (sizes.size() != 2) field->refuse("it must be two numbers");
  return Shape{sizes[0].integer_in(1, 1 << 28), sizes[1].integer_in(1, 1 << 28)};
}

}  // namespace

Quantization read_quantization(const JsonField& config) {
  auto settings = config.find(kQuantizationKey);
  if (const auto text = config.find("text_config"); text && !settings) {
    settings = text->find(kQuantizationKey);
  }
  if (!settings) return {};
  const auto method = settings->get<std::string>("quant_method", "");
  if (method == "mxfp4") return {Quantization::Method::mxfp4};
  if (method != "fp8") {
    settings->find("quant_method")
        .value_or(*settings)
        .refuse(
            "of quantized models only fp8 and mxfp4 are supported; use the 16-bit or 32-bit "
            "weights");
  }
  if (settings->get<std::string>("expert_dtype", "fp8") != "fp8") {
    (*settings)["expert_dtype"].refuse("only fp8 is supported");
  }
  return {Quantization::Method::fp8, read_block(*settings)};
}

bool QuantizedTensors::take(const Path& file, const SafetensorsEntry& entry) {
  if (quantization_.method == Quantization::Method::none) return false;
  const std::string& name = entry.name;
  const bool is_fp8 = quantization_.method == Quantization::Method::fp8;
  const auto keep = [&](std::map<std::string, CarriedTensor>& parts, const std::string& key) {
    if (parts.emplace(key, CarriedTensor{file, entry}).second) return true;
    fail("{} holds {}, and so does another file; remove the stale one", file.string(), name);
  };
  if (is_fp8 ? entry.dtype == DType::e4m3 || entry.dtype == DType::e5m2
             : name.ends_with(kMxCodes)) {
    return keep(codes_, name);
  }
  if (is_fp8 && name.ends_with(kFp8Scales)) return keep(scales_, without_ending(name, kFp8Scales));
  if (!is_fp8 && name.ends_with(kMxScales)) {
    return keep(scales_, without_ending(name, kMxScales).append(kMxCodes));
  }
  return is_fp8 && name.ends_with("activation_scale");  // Only products in fp8 need it.
}

std::vector<WidenedTensor> QuantizedTensors::widened() const {
  for (const auto& [name, scales] : scales_) {
    if (codes_.contains(name)) continue;
    fail("{} holds {}, but the folder has no quantized {} for it to scale", scales.file.string(),
         scales.entry.name, name);
  }
  std::vector<WidenedTensor> tensors;
  tensors.reserve(codes_.size());
  const bool is_fp8 = quantization_.method == Quantization::Method::fp8;
  for (const auto& [name, codes] : codes_) {
    tensors.push_back(is_fp8 ? widened_fp8(codes) : widened_mxfp4(codes));
  }
  return tensors;
}

const CarriedTensor& QuantizedTensors::scales_of(const CarriedTensor& codes,
                                                 const std::string& name) const {
  const auto scales = scales_.find(codes.entry.name);
  if (scales != scales_.end()) return scales->second;
  fail("{}: {} is quantized, but the folder lacks its scales, {}", codes.file.string(),
       codes.entry.name, name);
}

WidenedTensor QuantizedTensors::widened_fp8(const CarriedTensor& codes) const {
  const SafetensorsEntry& entry = codes.entry;
  const CarriedTensor& scales = scales_of(codes, entry.name + std::string(kFp8Scales));
  if (entry.dims.size() < 2 || entry.byte_count() == 0) {
    refuse_tensor(codes, "only matrices can be quantized");
  }
  if (scales.entry.dtype == DType::i32 || scales.entry.dtype == DType::i64) {
    refuse_tensor(scales, "scales cannot have that type");
  }
  const Shape shape = entry.shape();
  const Shape found = scales.entry.shape();
  const int64_t rows = entry.dims[entry.dims.size() - 2];
  const auto packed = [&](int64_t stacked, std::optional<Shape> block) {
    return PackedMatrix{array_of(codes), array_of(scales), shape,
                        block.value_or(Shape{stacked, shape.cols}), stacked};
  };
  std::vector readings{packed(rows, quantization_.block), packed(rows, {})};
  // Fusing quantized experts leaves the gate and the up projection each with scales of its own.
  if (entry.name.ends_with("gate_up_proj") && rows % 2 == 0) {
    readings.insert(readings.end(), {packed(rows / 2, quantization_.block), packed(rows / 2, {})});
  }
  for (const PackedMatrix& reading : readings) {
    const Shape wanted = reading.scales_shape();
    const bool one_each = wanted.count() == shape.rows / reading.stacked_rows;
    if (one_each ? found.count() == wanted.count() : found == wanted)
      return {entry.name, entry.dims, TiledMatrix(FileMatrix::widening(reading))};
  }
  refuse_tensor(scales, fmt::format("the weight_block_size of config.json implies {}",
                                    format_shape(readings.front().scales_shape())));
}

/// The codes are [experts, outputs, blocks, 16], whereas the unquantized tensor has the inputs
/// before the outputs.
WidenedTensor QuantizedTensors::widened_mxfp4(const CarriedTensor& codes) const {
  const std::string name = without_ending(codes.entry.name, kMxCodes);
  const CarriedTensor& scales = scales_of(codes, name + std::string(kMxScales));
  const std::vector<int64_t>& dims = codes.entry.dims;
  if (codes.entry.dtype != DType::u8 || dims.size() != 4 || dims[3] != kMxBlock / 2 ||
      dims[0] > kMaxExperts || codes.entry.byte_count() == 0) {
    refuse_tensor(codes, "MXFP4 has uint8 of shape [experts, outputs, inputs / 32, 16]");
  }
  if (scales.entry.dtype != DType::u8 ||
      scales.entry.dims != std::vector(dims.begin(), dims.end() - 1)) {
    refuse_tensor(scales, "MXFP4 has one uint8 for each block");
  }
  const int64_t experts = dims[0];
  const Shape one{dims[1], dims[2] * kMxBlock};
  const FileMatrix all = FileMatrix::widening(
      {array_of(codes), array_of(scales), {experts * one.rows, one.cols}, {1, kMxBlock}, one.rows});
  TiledMatrix values(Shape{experts * one.cols, one.rows});
  for (int64_t expert = 0; expert < experts; ++expert) {
    values.place(expert * one.cols, 0,
                 TiledMatrix(all.slice({expert * one.rows, 0, one}).transposed()));
  }
  return {name, {experts, one.cols, one.rows}, std::move(values)};
}

}  // namespace bevatron::hugging_face
