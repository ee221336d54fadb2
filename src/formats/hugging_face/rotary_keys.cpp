#include "formats/hugging_face/rotary_keys.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/hugging_face/config_fields.h"
#include "formats/hugging_face/family.h"

namespace bevatron::hugging_face {
namespace {

constexpr const char* kOriginalKey = "original_max_position_embeddings";
constexpr const char* kPercentKey = "partial_rotary_factor";
constexpr const char* kFullKey = "full_attention";
constexpr const char* kWindowKey = "sliding_attention";

/// The objects that describe one table; an earlier one's member hides a later one's.
class RopeObjects {
 public:
  void add(const std::optional<JsonField>& object) {
    if (object && !object->members().empty()) objects_.push_back(*object);
  }
  bool empty() const { return objects_.empty(); }

  std::optional<JsonField> find(std::string_view key) const {
    for (const JsonField& object : objects_) {
      if (object.has(key)) return object.find(key);
    }
    return std::nullopt;
  }
  JsonField operator[](std::string_view key) const {
    const auto field = find(key);
    return field ? *field : objects_.front()[key];
  }
  const char* type_key() const { return find("rope_type") ? "rope_type" : "type"; }
  std::string type() const {
    const auto field = find(type_key());
    return field ? field->as<std::string>() : "default";
  }
  double positive_or(std::string_view key, double fallback) const {
    const auto field = find(key);
    return field ? positive(*field) : fallback;
  }
  /// transformers takes 0 for absent in some of YaRN's keys.
  double nonzero_or(std::string_view key, double fallback) const {
    const auto field = find(key);
    return field && field->as<double>() != 0 ? positive(*field) : fallback;
  }

 private:
  std::vector<JsonField> objects_;
};

double growth(int64_t positions, int64_t original) {
  return static_cast<double>(positions) / static_cast<double>(original);
}

YarnScaling read_yarn_keys(const RopeObjects& rope, int64_t original, int64_t positions) {
  YarnScaling yarn{rope.positive_or("factor", growth(positions, original)), original,
                   rope.nonzero_or("beta_fast", 32), rope.nonzero_or("beta_slow", 1)};
  if (const auto truncate = rope.find("truncate")) yarn.whole_pairs = truncate->as<bool>();
  const double above = rope.nonzero_or("mscale", 0);
  const double below = rope.nonzero_or("mscale_all_dim", 0);
  yarn.amplitude = rope.positive_or("attention_factor", above > 0 && below > 0
                                                            ? yarn_amplitude(yarn.factor, above) /
                                                                  yarn_amplitude(yarn.factor, below)
                                                            : yarn_amplitude(yarn.factor));
  return yarn;
}

LongRopeScaling read_long_rope_keys(const RopeObjects& rope, int64_t original, int64_t positions,
                                    int64_t pairs) {
  const auto factors = [&](const char* key) {
    std::vector<double> values;
    for (const JsonField& item : rope[key].items()) values.push_back(positive(item));
    if (std::ssize(values) != pairs)
      rope[key].refuse(fmt::format("a head has {} rotary pairs", pairs));
    return values;
  };
  const double factor = rope.positive_or("factor", growth(positions, original));
  return {factors("short_factor"), factors("long_factor"), original,
          rope.positive_or("attention_factor", long_rope_amplitude(factor, original))};
}

/// Null if the family can turn that part of each head.
const char* percent_fault(double percent, const RotaryKeys& keys) {
  if (keys.percent == 0 && percent != 1) return "only 1 is supported for this architecture";
  return percent > 1 ? "it must be at most 1" : nullptr;
}

/// `rotary` has the values that `rope` may override, and `original` overrides that of `rope`.
RotaryConfig read_table(const RopeObjects& rope, RotaryConfig rotary, const RotaryKeys& keys,
                        std::optional<int64_t> original, const ModelSpec& model) {
  rotary.base = rope.positive_or("rope_theta", rotary.base);
  rotary.percent = rope.positive_or(kPercentKey, rotary.percent);
  if (const char* fault = percent_fault(rotary.percent, keys)) rope[kPercentKey].refuse(fault);
  const std::string type = rope.type();
  const int64_t positions = model.max_positions;
  if (!original)
    original = rope.find(kOriginalKey) ? rope[kOriginalKey].integer_in(1, 1 << 28) : positions;

  if (type == "longrope" || (keys.as_in_phi3 && (type == "su" || type == "yarn"))) {
    rotary.long_rope =
        read_long_rope_keys(rope, *original, positions, rotary.pairs(model.head_size));
  } else if (type == "linear") {
    rotary.interpolation = positive(rope["factor"]);
  } else if (type == "llama3") {
    rotary.llama3 = {positive(rope["factor"]), positive(rope["low_freq_factor"]),
                     positive(rope["high_freq_factor"]), *original};
  } else if (type == "yarn") {
    rotary.yarn = read_yarn_keys(rope, *original, positions);
  } else if (type == "dynamic") {
    rotary.dynamic = {positive(rope["factor"]), positions};
  } else if (type != "default") {
    rope[rope.type_key()].refuse(
        "only the default, linear, llama3, yarn, longrope and dynamic rotary scalings are "
        "supported");
  }
  return rotary;
}

RopeObjects lone_rope_object(const JsonField& config) {
  RopeObjects rope;
  rope.add(config.find("rope_scaling"));
  if (rope.empty()) rope.add(config.find("rope_parameters"));
  return rope;
}

void read_one_table(const JsonField& config, const RotaryKeys& keys, const RotaryConfig& outer,
                    ModelSpec& model) {
  const RopeObjects rope = lone_rope_object(config);
  for (const char* key : {kFullKey, kWindowKey}) {
    if (rope.find(key)) rope[key].refuse("all layers of this architecture share their settings");
  }
  std::optional<int64_t> original;
  if (keys.as_in_phi3 || config.find(kOriginalKey)) original = size(config, kOriginalKey, 4096);
  model.rotary = read_table(rope, outer, keys, original, model);
}

void read_two_tables(const JsonField& config, const RotaryKeys& keys, const RotaryConfig& outer,
                     ModelSpec& model) {
  const auto scaling = config.find("rope_scaling");
  const auto nested = config.find("rope_parameters");
  if (nested) nested->expect_only({kFullKey, kWindowKey});
  RopeObjects full;
  RopeObjects windowed;
  full.add(scaling);
  full.add(nested ? nested->find(kFullKey) : std::nullopt);
  windowed.add(nested ? nested->find(kWindowKey) : std::nullopt);
  // transformers would pass over these, which cannot be what the file means.
  if (scaling && !full.find("rope_type") &&
      scaling->get<std::string>("type", "default") != "default") {
    (*scaling)["type"].refuse("this architecture needs it under the name rope_type");
  }
  for (const RopeObjects& rope : {full, windowed}) {
    const auto truncate = rope.find("truncate");
    if (truncate && !truncate->as<bool>()) truncate->refuse("this architecture always truncates");
  }
  const double window_base = keys.window_base_key != nullptr
                                 ? positive(config, keys.window_base_key, keys.window_base)
                                 : keys.window_base;
  model.rotary = read_table(full, outer, keys, {}, model);
  model.window_rotary = read_table(windowed, {.base = window_base}, keys, {}, model);
}

/// The members of rope_scaling, where max_position_embeddings is `positions`.
OrderedJson scaling_members(const RotaryConfig& rotary, int64_t positions) {
  if (const auto& llama3 = rotary.llama3) {
    return {{"rope_type", "llama3"},
            {"factor", llama3->factor},
            {"low_freq_factor", llama3->low_freq_factor},
            {"high_freq_factor", llama3->high_freq_factor},
            {kOriginalKey, llama3->original_positions}};
  }
  if (const auto& yarn = rotary.yarn) {
    OrderedJson members{{"rope_type", "yarn"},
                        {"factor", yarn->factor},
                        {kOriginalKey, yarn->original_positions},
                        {"beta_fast", yarn->beta_fast},
                        {"beta_slow", yarn->beta_slow}};
    if (!yarn->whole_pairs) members["truncate"] = false;
    if (yarn->amplitude != yarn_amplitude(yarn->factor))
      members["attention_factor"] = yarn->amplitude;
    return members;
  }
  if (const auto& scaling = rotary.long_rope) {
    const int64_t original = scaling->original_positions;
    OrderedJson members{{"rope_type", "longrope"},
                        {"short_factor", scaling->short_factors},
                        {"long_factor", scaling->long_factors},
                        {kOriginalKey, original}};
    if (scaling->amplitude != long_rope_amplitude(growth(positions, original), original)) {
      members["attention_factor"] = scaling->amplitude;
    }
    return members;
  }
  if (rotary.dynamic) return {{"rope_type", "dynamic"}, {"factor", rotary.dynamic->factor}};
  if (rotary.interpolation == 1) return {{"rope_type", "default"}};
  return {{"rope_type", "linear"}, {"factor", rotary.interpolation}};
}

std::optional<DynamicScaling> dynamic_scaling(const ModelSpec& model) {
  return model.window_rotary && !model.rotary.dynamic ? model.window_rotary->dynamic
                                                      : model.rotary.dynamic;
}

}  // namespace

void read_rotary_keys(const JsonField& config, const RotaryKeys& keys, ModelSpec& model) {
  expect_flag(config, "rope_interleaved", false);
  const RotaryConfig outer{
      .base = positive(config, keys.base_key, keys.base),
      .percent = positive(config, keys.percent_key, keys.percent > 0 ? keys.percent : 1)};
  if (const char* fault = percent_fault(outer.percent, keys))
    config[keys.percent_key].refuse(fault);
  (keys.window_base > 0 ? read_two_tables : read_one_table)(config, keys, outer, model);
  if (const auto dynamic = dynamic_scaling(model)) {
    const double reach = static_cast<double>(model.max_positions) * std::max(dynamic->factor, 1.0);
    model.max_positions = static_cast<int64_t>(std::min(reach, 0x1p28));
  }
}

double read_score_factor(const JsonField& config) {
  const RopeObjects rope = lone_rope_object(config);
  const double weight = rope.nonzero_or("mscale_all_dim", 0);
  if (weight == 0 || rope.type() == "default") return 1;
  return std::pow(yarn_amplitude(positive(rope["factor"]), weight), 2);
}

void write_score_factor(double factor, const RotaryConfig& rotary, OrderedJson& config) {
  const double stretch = config["rope_parameters"].value("factor", 1.0);
  if (stretch <= 1) return;
  // The inverse of yarn_amplitude, without the last digits, which are only rounding.
  const auto weight_for = [&](double amplitude) {
    return std::round((amplitude - 1) / (yarn_amplitude(stretch) - 1) * 1e9) / 1e9;
  };
  const double below = weight_for(std::sqrt(factor));
  if (below <= 0) return;
  OrderedJson members{{"mscale_all_dim", below}};
  if (const auto& yarn = rotary.yarn) {
    const double above = weight_for(yarn->amplitude * std::sqrt(factor));
    if (above > 0) members["mscale"] = above;
    members["attention_factor"] = yarn->amplitude;
  }
  for (const char* place : {"rope_scaling", "rope_parameters"}) config[place].update(members);
}

bool has_rotary_object(const JsonField& config) {
  return !lone_rope_object(config).empty() || config.find("rope_parameters");
}

void fit_rotary(const RotaryKeys& keys, ModelSpec& model) {
  const RotaryConfig& rotary = model.rotary;
  need(rotary.percent == 1 || keys.percent > 0, "rotary positions on only a part of each head");
  need(rotary.percent == 1 || !rotary.interleaved,
       "--rotary-interleaved on only a part of each head");
  need(rotary.scalings() <= 1, "two kinds of rotary scaling");
  need(!keys.as_in_phi3 || rotary.scalings() == 0 || rotary.long_rope,
       "a rotary scaling other than LongRoPE on only a part of each head");
  need(keys.window_base == 0 || !rotary.yarn || rotary.yarn->whole_pairs,
       "--no-yarn-correction-range-round-to-int");
  model.rotary.interleaved = false;
  if (model.window_rotary) model.window_rotary->interleaved = false;
}

void write_rotary_keys(const ModelSpec& model, const RotaryKeys& keys, OrderedJson& config) {
  const auto dynamic = dynamic_scaling(model);
  const int64_t positions = dynamic ? dynamic->original_positions : model.max_positions;
  const auto parameters = [&](const RotaryConfig& rotary) {
    OrderedJson members{{"rope_theta", rotary.base}};
    members.update(scaling_members(rotary, positions));
    if (keys.percent > 0) members[kPercentKey] = rotary.percent;
    return members;
  };
  const RotaryConfig& rotary = model.rotary;
  const RotaryConfig& windowed = model.window_rotary ? *model.window_rotary : rotary;
  config["max_position_embeddings"] = positions;
  config[keys.base_key] = rotary.base;
  if (keys.percent > 0) config[keys.percent_key] = rotary.percent;
  if (keys.window_base_key != nullptr) config[keys.window_base_key] = windowed.base;
  if (rotary.scalings() > 0) config["rope_scaling"] = scaling_members(rotary, positions);
  if (keys.as_in_phi3 && rotary.long_rope) {  // transformers 4 takes only three members there.
    OrderedJson& scaling = config["rope_scaling"];
    scaling.erase("rope_type");
    scaling.erase(kOriginalKey);
    scaling["type"] = "longrope";
    config[kOriginalKey] = rotary.long_rope->original_positions;
  }
  config["rope_parameters"] = keys.window_base > 0 ? OrderedJson{{kFullKey, parameters(rotary)},
                                                                 {kWindowKey, parameters(windowed)}}
                                                   : parameters(rotary);
}

}  // namespace bevatron::hugging_face
