#include "formats/hugging_face/config.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <exception>
#include <nlohmann/json.hpp>
#include <ranges>

#include "checkpoint/settings.h"
#include "formats/hugging_face/fitting.h"
#include "formats/hugging_face/vision.h"

namespace bevatron::hugging_face {
namespace {

const Family& family_named_in(const JsonField& config) {
  if (const Family* family = find_family(config["model_type"].as<std::string>())) return *family;
  config["model_type"].refuse(
      fmt::format("only {} are supported, alone or inside {}, {}",
                  fmt::join(families() | std::views::transform(&Family::model_type), ", "),
                  fmt::join(wrappers() | std::views::transform(&Wrapper::model_type), ", "),
                  fmt::join(kVisionModelTypes, ", ")));
}

/// If no family fits, the error is that of the one that suits best.
ModelConfig fitted_to_best(const ModelSpec& model, const Family* origin) {
  std::vector<const Family*> candidates;
  const auto may_hold = [&](const Family& family) {
    return family.has_experts || !model.has_experts();
  };
  // Flags may have changed the model since it came.
  if (origin != nullptr && may_hold(*origin)) candidates.push_back(origin);
  for (const Family& family : families() | std::views::reverse) {
    if (may_hold(family) && family.suits(model)) candidates.push_back(&family);
  }
  std::exception_ptr first_refusal;
  for (const Family* family : candidates) {
    try {
      return {family, fitted_to(*family, model)};
    } catch (const UsageError&) {
      if (!first_refusal) first_refusal = std::current_exception();
    }
  }
  std::rethrow_exception(first_refusal);
}

ModelConfig read_any_model(const JsonField& config, const Path& file) {
  if (const Wrapper* wrapper = find_wrapper(config.get<std::string>("model_type", ""))) {
    if (const auto text = config.find("text_config")) text->members();  // It must be an object.
    const std::string text = decoder_settings(read_json_file(file)).dump();
    ModelConfig decoder =
        read_decoder_config(JsonField::parse(text, "text_config in " + file.string()), file);
    decoder.wrapper = wrapper;
    return decoder;
  }
  if (read_lone_tower_config(config, file)) {
    config["model_type"].refuse(
        "that is only a vision tower; join it to a language model with `bevatron convert --load "
        "MODEL --vision-tower TOWER`");
  }
  const std::optional<ModelConfig> with_images = read_vision_config(config, file);
  return with_images ? *with_images : read_decoder_config(config, file);
}

/// transformers passes over one such layer whatever the keys say.
int64_t count_draft_layers(const JsonField& config) {
  const auto count =
      config.get("num_nextn_predict_layers", config.get<int64_t>("num_mtp_layers", 1));
  return std::clamp<int64_t>(count, 1, kMaxLookAhead);
}

}  // namespace

ModelConfig read_config(const Path& file) {
  const JsonField config = JsonField::read(file);
  const Quantization quantization = read_quantization(config);
  ModelConfig result = read_any_model(config, file);
  result.quantization = quantization;
  if (result.family->has_draft_layers) result.draft_layers = count_draft_layers(config);
  return result;
}

ModelConfig read_decoder_config(const JsonField& config, const Path& file) {
  const Family& family = family_named_in(config);
  const ModelSpec model = read_family(family, config);
  check_model_sizes(model, file);
  return {&family, model};
}

ModelConfig nearest_config(const ModelSpec& model, std::string_view origin) {
  ModelConfig config = fitted_to_best(model, find_family(origin));
  if (model.vision) choose_vision_layout(config);
  return config;
}

std::string_view model_type(const ModelConfig& config) {
  if (config.wrapper != nullptr) return config.wrapper->model_type;
  return config.model.vision ? kVisionModelTypes.at(static_cast<size_t>(config.layout))
                             : config.family->model_type;
}

OrderedJson config_json(const ModelConfig& config, DType dtype, const DeclaredIds& ids) {
  const auto id = [](std::optional<int32_t> value) {
    return value ? OrderedJson(*value) : OrderedJson();
  };
  const std::vector<OrderedJson> ends(ids.ends.begin(), ids.ends.end());
  OrderedJson eos = ends.size() == 1 ? ends.front() : OrderedJson();
  if (ends.size() > 1) eos = ends;
  // transformers takes it for a row of the embedding.
  const OrderedJson pad =
      ids.pad.value_or(0) < config.model.vocab_size ? id(ids.pad) : OrderedJson();
  const char* dtype_name = dtype == DType::bf16 ? "bfloat16" : "float32";
  if (dtype == DType::f16) dtype_name = "float16";

  OrderedJson members{{"architectures", OrderedJson::array({config.family->class_name})},
                      {"model_type", config.family->model_type},
                      {"dtype", dtype_name},
                      {"torch_dtype", dtype_name},
                      {"vocab_size", config.model.vocab_size},
                      {"bos_token_id", id(ids.bos)},
                      {"eos_token_id", eos},
                      {"pad_token_id", pad},
                      {"tie_word_embeddings", config.model.tied_output},
                      {"initializer_range", config.model.init_std}};
  config.family->write(config.model, members);
  return members;
}

}  // namespace bevatron::hugging_face
