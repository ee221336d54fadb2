#include "checkpoint/settings.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>

#include "models/options.h"
#include "models/vision/presets.h"

namespace bevatron {
namespace {

// Each enum's names, in the order of its values.
constexpr auto names(PositionKind) { return std::array{"learned", "rotary", "none"}; }
constexpr auto names(DType) { return std::array{"fp32", "bf16", "fp16"}; }
constexpr auto names(NormKind) { return std::array{"layer", "rms"}; }
constexpr auto names(Activation) {
  return std::array{"gelu_tanh",     "gelu_erf",    "squared_relu", "swiglu",     "quick_gelu",
                    "silu",          "relu",        "sigmoid",      "geglu_tanh", "geglu_erf",
                    "squared_reglu", "quick_geglu", "reglu",        "glu"};
}
constexpr auto names(SoftmaxKind) { return std::array{"vanilla", "off_by_one", "learnable"}; }
constexpr auto names(OutputBias) { return std::array{"as_mlp", "present", "absent"}; }
constexpr auto names(NormPlacement) { return std::array{"before", "after", "both"}; }
constexpr auto names(RouterScore) { return std::array{"softmax", "sigmoid", "sqrt_softplus"}; }
constexpr auto names(DropPolicy) { return std::array{"probs", "position"}; }
constexpr auto names(TowerKind) { return std::array{"internvit", "clip", "siglip"}; }
constexpr auto names(ResizeFilter) {
  return std::array{"nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"};
}
constexpr auto names(DecayStyle) {
  return std::array{"constant", "linear", "cosine", "inverse_square_root", "wsd"};
}
constexpr auto names(WsdDecayStyle) {
  return std::array{"exponential", "linear", "cosine", "minus_sqrt"};
}
constexpr auto names(WeightDecayStyle) { return std::array{"constant", "linear", "cosine"}; }
constexpr auto names(TokenizerKind) {
  return std::array{"byte",         "null",
                    "gpt2_bpe",     "sentencepiece",
                    "hugging_face", "llama_sentencepiece",
                    "transformers", "gpt_sentencepiece",
                    "llama2",       "marked_sentencepiece"};
}

template <class T>
struct IfSet {
  T& field;
};

/// Visits a field that is stored only where it is not at its default.
template <class T>
void visit_if_set(auto& visit, const char* key, T& field) {
  IfSet<T> marked{field};
  visit(key, marked);
}

// Each struct's fields, listed once for both reading and writing.
void fields(auto& visit, Llama3Scaling& scaling) {
  visit("factor", scaling.factor);
  visit("low_freq_factor", scaling.low_freq_factor);
  visit("high_freq_factor", scaling.high_freq_factor);
  visit("original_positions", scaling.original_positions);
}

void fields(auto& visit, YarnScaling& scaling) {
  visit("factor", scaling.factor);
  visit("original_positions", scaling.original_positions);
  visit("beta_fast", scaling.beta_fast);
  visit("beta_slow", scaling.beta_slow);
  visit("whole_pairs", scaling.whole_pairs);
  visit("amplitude", scaling.amplitude);
}

void fields(auto& visit, LongRopeScaling& scaling) {
  visit("short_factors", scaling.short_factors);
  visit("long_factors", scaling.long_factors);
  visit("original_positions", scaling.original_positions);
  visit("amplitude", scaling.amplitude);
}

void fields(auto& visit, DynamicScaling& scaling) {
  visit("factor", scaling.factor);
  visit("original_positions", scaling.original_positions);
}

void fields(auto& visit, DeltaNetShape& shape) {
  visit("key_heads", shape.key_heads);
  visit("value_heads", shape.value_heads);
  visit("key_size", shape.key_size);
  visit("value_size", shape.value_size);
  visit("conv_width", shape.conv_width);
}

void fields(auto& visit, LatentShape& shape) {
  visit("query_rank", shape.query_rank);
  visit("key_value_rank", shape.key_value_rank);
  visit("plain_size", shape.plain_size);
  visit("rotary_size", shape.rotary_size);
  visit("value_size", shape.value_size);
  visit("normed", shape.normed);
  visit_if_set(visit, "norm_epsilon", shape.norm_epsilon);
}

void fields(auto& visit, GateLimits& limits) {
  visit("clamp", limits.clamp);
  visit("offset", limits.offset);
}

void fields(auto& visit, RouterOptions& router) {
  visit("chosen", router.chosen);
  visit("score", router.score);
  visit("normalizes", router.normalizes);
  visit("scale", router.scale);
  visit("groups", router.groups);
  visit("chosen_groups", router.chosen_groups);
  visit("group_summands", router.group_summands);
}

void fields(auto& visit, Balancing& balancing) {
  visit("microbatch_loss", balancing.microbatch_loss);
  visit("sequence_loss", balancing.sequence_loss);
  visit("global_loss", balancing.global_loss);
  visit("z_loss", balancing.z_loss);
  visit("bias_rate", balancing.bias_rate);
  visit("sinkhorn", balancing.sinkhorn);
  visit("capacity", balancing.capacity);
  visit("drop_policy", balancing.drop_policy);
  visit("jitter", balancing.jitter);
}

void fields(auto& visit, Mixture& mixture) {
  visit("experts", mixture.experts);
  visit("width", mixture.width);
  visit("router", mixture.router);
  visit("router_bias", mixture.router_bias);
  visit("expert_bias", mixture.expert_bias);
  visit("weighs_input", mixture.weighs_input);
  visit("shared_width", mixture.shared_width);
  visit("shared_gate", mixture.shared_gate);
  visit("balancing", mixture.balancing);
}

void fields(auto& visit, LookAhead& ahead) {
  visit("depths", ahead.depths);
  visit("loss_factor", ahead.loss_factor);
  visit("repeated", ahead.repeated);
  visit("detached", ahead.detached);
}

void fields(auto& visit, RotaryConfig& rotary) {
  visit("base", rotary.base);
  visit("percent", rotary.percent);
  visit("interleaved", rotary.interleaved);
  visit("interpolation", rotary.interpolation);
  visit("llama3", rotary.llama3);
  visit_if_set(visit, "yarn", rotary.yarn);
  visit_if_set(visit, "long_rope", rotary.long_rope);
  visit_if_set(visit, "dynamic", rotary.dynamic);
}

void fields(auto& visit, NormOptions& norm) {
  visit("kind", norm.kind);
  visit("epsilon", norm.epsilon);
  visit("zero_centered", norm.zero_centered);
}

void fields(auto& visit, TowerConfig& tower) {
  visit("kind", tower.kind);
  visit("layers", tower.layers);
  visit("hidden", tower.hidden);
  visit("ffn_hidden", tower.ffn_hidden);
  visit("heads", tower.heads);
  visit("head_size", tower.head_size);
  visit("tile_height", tower.tile_height);
  visit("tile_width", tower.tile_width);
  visit("patch", tower.patch);
  visit("norm", tower.norm);
  visit("activation", tower.activation);
  visit("class_token", tower.class_token);
  visit("patch_bias", tower.patch_bias);
  visit("qkv_bias", tower.qkv_bias);
  visit("qk_norm", tower.qk_norm);
  visit("layer_scale", tower.layer_scale);
  visit("input_norm", tower.input_norm);
  visit("final_norm", tower.final_norm);
  visit("feature_layer", tower.feature_layer);
}

void fields(auto& visit, ProjectorConfig& projector) {
  visit("width", projector.width);
  visit("norm", projector.norm);
  visit("activation", projector.activation);
  visit("bias", projector.bias);
}

void fields(auto& visit, VisionConfig& vision) {
  visit("tower", vision.tower);
  visit("drop_class_token", vision.drop_class_token);
  visit("pixel_shuffle", vision.pixel_shuffle);
  visit("projector", vision.projector);
}

void fields(auto& visit, RetroConfig& retro) {
  visit("chunk_length", retro.chunk_length);
  visit("neighbours", retro.neighbours);
  visit("retrieved_chunks", retro.retrieved_chunks);
  visit("encoder_layers", retro.encoder_layers);
  visit("encoder_hidden_dropout", retro.encoder_hidden_dropout);
  visit("encoder_attention_dropout", retro.encoder_attention_dropout);
  visit("attention_gate", retro.attention_gate);
}

void fields(auto& visit, AdaptedModule& module) { visit_fields(module, visit); }

void fields(auto& visit, BaseModel& base) { visit_fields(base, visit); }

void fields(auto& visit, AdapterSpec& adapter) { visit_fields(adapter, visit); }

void fields(auto& visit, ModelSpec& model) {
  visit("layers", model.layers);
  visit("hidden", model.hidden);
  visit("ffn_hidden", model.ffn_hidden);
  visit("heads", model.heads);
  visit("kv_groups", model.kv_groups);
  visit("head_size", model.head_size);
  visit("vocab_size", model.vocab_size);
  visit("vocab_multiple", model.vocab_multiple);
  visit("max_positions", model.max_positions);
  visit("attention_window", model.attention_window);
  visit("positions", model.positions);
  visit("rotary", model.rotary);
  visit("norm", model.norm);
  visit("activation", model.activation);
  visit("linear_bias", model.linear_bias);
  visit("qkv_bias", model.qkv_bias);
  visit("tied_output", model.tied_output);
  visit("hidden_dropout", model.hidden_dropout);
  visit("attention_dropout", model.attention_dropout);
  visit("init_std", model.init_std);
  visit("vision", model.vision);
  visit("retro", model.retro);
  visit_model_options([&](const ModelOption& option, auto member) {
    visit_if_set(visit, option.key, model.*member);
  });
  visit_if_set(visit, "window_rotary", model.window_rotary);
  visit_if_set(visit, "delta_net_layers", model.delta_net_layers);
  visit_if_set(visit, "delta_net", model.delta_net);
  visit_if_set(visit, "latent", model.latent);
  visit_if_set(visit, "gate_limits", model.gate_limits);
  visit_if_set(visit, "expert_layers", model.expert_layers);
  visit_if_set(visit, "mixture", model.mixture);
  visit_if_set(visit, "look_ahead", model.look_ahead);
  visit_if_set(visit, "adapter", model.adapter);
}

void fields(auto& visit, Progress& progress) {
  visit("iteration", progress.iteration);
  visit("samples", progress.samples);
  visit("tokens", progress.tokens);
  visit("valid_samples", progress.valid_samples);
}

void fields(auto& visit, LrScheduleConfig& schedule) {
  visit("max_lr", schedule.max_lr);
  visit("min_lr", schedule.min_lr);
  visit("initial_lr", schedule.initial_lr);
  visit("warmup_samples", schedule.warmup_samples);
  visit("decay_samples", schedule.decay_samples);
  visit("style", schedule.style);
  visit("wsd_decay_samples", schedule.wsd_decay_samples);
  visit("wsd_style", schedule.wsd_style);
  visit("decay_tokens", schedule.decay_tokens);
  visit("warmup_tokens", schedule.warmup_tokens);
  visit("vocabulary_max_lr", schedule.vocabulary_max_lr);
  visit("vocabulary_min_lr", schedule.vocabulary_min_lr);
  visit("start_weight_decay", schedule.start_weight_decay);
  visit("end_weight_decay", schedule.end_weight_decay);
  visit("weight_decay_samples", schedule.weight_decay_samples);
  visit("weight_decay_style", schedule.weight_decay_style);
}

void fields(auto& visit, LrPosition& position) {
  visit("samples", position.samples);
  visit("tokens", position.tokens);
  visit("tokens_at_warmup_end", position.tokens_at_warmup_end);
}

void fields(auto& visit, LossScaleState& scale) {
  visit("scale", scale.scale);
  visit("clean_steps", scale.clean_steps);
  visit("hysteresis_left", scale.hysteresis_left);
}

void fields(auto& visit, AdamSettings& adam) {
  visit("beta1", adam.beta1);
  visit("beta2", adam.beta2);
  visit("epsilon", adam.epsilon);
}

void fields(auto& visit, OptimizerProgress& optimizer) {
  visit("adam_steps", optimizer.steps);
  visit("adam", optimizer.adam);
  visit("rule", optimizer.rule_name);
  visit("schedule", optimizer.schedule);
  visit("schedule_position", optimizer.schedule_position);
  visit("loss_scale", optimizer.loss_scale);
}

void fields(auto& visit, LoaderOrder& order) {
  visit("cyclic", order.cyclic);
  visit("sharded", order.sharded);
  visit("micro_batch", order.micro_batch);
  visit("dp_size", order.dp_size);
}

void fields(auto& visit, EpochLayout& epochs) {
  visit("records", epochs.records);
  visit("digest", epochs.digest);
  visit("global_batch", epochs.global_batch);
  visit("keep_last", epochs.keep_last);
  visit("first_iteration", epochs.first_iteration);
}

void fields(auto& visit, DataFact& fact) {
  visit("name", fact.name);
  visit("value", fact.value);
  visit("files", fact.files);
}

void fields(auto& visit, SetPlace& set) {
  visit("digest", set.digest);
  visit("source", set.source);
  visit("weight", set.weight);
  visit("begin", set.begin);
  visit("end", set.end);
  visit("tokens", set.tokens);
  visit("seed", set.seed);
  visit("planned_rows", set.planned_rows);
  visit("first_row", set.first_row);
  visit("cyclic", set.cyclic);
}

void fields(auto& visit, DataHistory& history) {
  visit("facts", history.facts);
  visit("planned_samples", history.planned_samples);
  visit("changed_at", history.changed_at);
  visit("sets", history.sets);
  visit("megatron_questions", history.megatron_questions);
}

void fields(auto& visit, ChatTemplate& format) { visit_fields(format, visit); }

void fields(auto& visit, Tiling& tiling) { visit_fields(tiling, visit); }

void fields(auto& visit, Resizing& resizing) { visit_fields(resizing, visit); }

void fields(auto& visit, ImageFormat& format) { visit_fields(format, visit); }

void fields(auto& visit, TrainingState& state) {
  visit("progress", state.progress);
  visit("optimizer", state.optimizer);
  visit("seed", state.seed);
  visit("order", state.order);
  visit("seq_length", state.seq_length);
  visit("flags", state.flags);
  visit("epochs", state.epochs);
  visit("origin", state.origin);
  visit("data", state.data);
  visit("planned_samples", state.planned_samples);
  visit("per_token_loss", state.per_token_loss);
  visit("implied", state.implied);
  visit("precision", state.precision);
  visit("local_layers", state.local_layers);
}

template <class T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;
template <class T>
concept List = std::is_same_v<T, std::vector<typename T::value_type>>;

template <class T>
concept Marked = requires(T marked) { marked.field; };

template <class T>
// NOLINTNEXTLINE(performance-unnecessary-value-param): fields() visits mutable references.
OrderedJson encode(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    return stored_number(value);
  } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
    return value;
  } else if constexpr (std::is_enum_v<T>) {
    return names(value).at(static_cast<size_t>(value));
  } else if constexpr (List<T> || std::is_same_v<T, PerChannel>) {
    OrderedJson items = OrderedJson::array();
    for (auto& item : value) items.push_back(encode(std::move(item)));
    return items;
  } else if constexpr (std::is_same_v<T, LayerSet>) {
    return value.numbers;
  } else if constexpr (Optional<T>) {
    return value ? encode(*value) : OrderedJson();
  } else {
    OrderedJson members = OrderedJson::object();
    auto write = [&](const char* key, auto& field) {
      if constexpr (!Marked<std::remove_cvref_t<decltype(field)>>) {
        members[key] = encode(field);
      } else if (field.field != std::remove_cvref_t<decltype(field.field)>{}) {
        members[key] = encode(field.field);
      }
    };
    fields(write, value);
    return members;
  }
}

template <class T>
T decode(const JsonField& json) {
  T value{};
  if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
    value = json.as<T>();
  } else if constexpr (std::is_enum_v<T>) {
    const auto known = names(value);
    const auto name = std::find(known.begin(), known.end(), json.as<std::string>());
    if (name == known.end()) json.refuse("this version of bevatron has no such choice");
    value = static_cast<T>(name - known.begin());
  } else if constexpr (List<T>) {
    for (const JsonField& item : json.items())
      value.push_back(decode<typename T::value_type>(item));
  } else if constexpr (std::is_same_v<T, PerChannel>) {
    value = parse_per_channel(json);
  } else if constexpr (std::is_same_v<T, LayerSet>) {
    value.numbers = decode<std::vector<int64_t>>(json);
  } else if constexpr (Optional<T>) {
    value = decode<typename T::value_type>(json);
  } else {
    std::vector<std::string_view> known;
    auto read = [&]<class Field>(const char* key, Field& field) {
      known.emplace_back(key);
      if constexpr (Marked<Field>) {
        if (const auto member = json.find(key))
          field.field = decode<std::remove_cvref_t<decltype(field.field)>>(*member);
      } else if constexpr (Optional<Field>) {
        if (const auto member = json.find(key)) field = decode<Field>(*member);
      } else {
        field = decode<Field>(json[key]);
      }
    };
    fields(read, value);
    json.expect_only(known);
  }
  return value;
}

}  // namespace

OrderedJson settings_json(const ModelSpec& model) { return encode(model); }

OrderedJson settings_json(const TrainingState& state) { return encode(state); }

OrderedJson settings_json(const ChatTemplate& format) { return encode(format); }

OrderedJson settings_json(const ImageFormat& format) { return encode(format); }

ModelSpec parse_model(const JsonField& fields) { return decode<ModelSpec>(fields); }

TrainingState parse_training_state(const JsonField& fields) {
  auto state = decode<TrainingState>(fields);
  const auto name = state.optimizer ? state.optimizer->rule_name : std::nullopt;
  if (name && find_update_rule(*name) == nullptr) {
    fields["optimizer"]["rule"].refuse("this version of bevatron has no such optimizer");
  }
  return state;
}

ChatTemplate parse_chat_template(const JsonField& fields) { return decode<ChatTemplate>(fields); }

ImageFormat parse_image_format(const JsonField& fields) {
  constexpr int64_t kMaxTiles = 1 << 10;
  auto format = decode<ImageFormat>(fields);
  fields["tiling"]["max_tiles"].integer_in(1, kMaxTiles);
  if (std::ranges::min(format.deviation) <= 0) fields["deviation"].refuse("each must be above 0");
  if (format.resizing) {
    for (const char* side : {"height", "width"}) {
      fields["resizing"][side].integer_in(0, kMaxResizedSide);
    }
    if (format.resizing->pad_to_square && !is_colour(format.mean)) {
      fields["mean"].refuse("as the colour of the padding, each must be from 0 to 1");
    }
  }
  return format;
}

PerChannel parse_per_channel(const JsonField& field) {
  const std::vector<JsonField> items = field.items();
  PerChannel values{};
  if (items.size() != values.size()) field.refuse("it must be three numbers");
  for (size_t channel = 0; channel < values.size(); ++channel) {
    values[channel] = items[channel].as<double>();
    if (!std::isfinite(values[channel])) items[channel].refuse("it must be finite");
  }
  return values;
}

std::string_view setting_name(Activation activation) {
  return names(activation).at(static_cast<size_t>(activation));
}

std::string_view setting_name(PositionKind positions) {
  return names(positions).at(static_cast<size_t>(positions));
}

std::string_view setting_name(TokenizerKind kind) {
  return names(kind).at(static_cast<size_t>(kind));
}

TokenizerKind parse_tokenizer_kind(const JsonField& field) { return decode<TokenizerKind>(field); }

}  // namespace bevatron
