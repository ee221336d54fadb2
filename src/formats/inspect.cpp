#include "formats/inspect.h"

#include <nlohmann/json.hpp>

#include <set>

#include "base/numbers.h"
#include "checkpoint/heritage.h"
#include "checkpoint/rectangles.h"
#include "checkpoint/settings.h"
#include "models/options.h"
#include "models/vision/presets.h"
#include "models/vision/tensors.h"

namespace bevatron {
namespace {

struct Totals {
  int64_t tensors = 0;
  int64_t bytes = 0;
  std::string dtypes;
};

Totals totals_of(const Checkpoint& checkpoint) {
  Totals totals;
  std::set<DType> dtypes;
  for (const std::string& name : checkpoint.tensor_names()) {
    const auto [shape, dtype] = checkpoint.find(name).value();
    ++totals.tensors;
    totals.bytes += shape.count() * size_of(dtype);
    dtypes.insert(dtype);
  }
  for (const DType dtype : dtypes) {
    totals.dtypes.append(totals.dtypes.empty() ? "" : " and ").append(name_of(dtype));
  }
  return totals;
}

std::string_view format_name(CheckpointFormat format) {
  constexpr std::string_view kNames[] = {"native", "hf", "megatron", "peft", "gguf"};
  return kNames[static_cast<size_t>(format)];
}

std::string describe_positions(const ModelSpec& model) {
  std::string text =
      fmt::format("{}, up to {}", setting_name(model.positions), model.max_positions);
  if (model.positions == PositionKind::rotary) {
    const RotaryConfig& rotary = model.rotary;
    text += fmt::format(", base {}", rotary.base);
    if (rotary.percent != 1) text += fmt::format(", on {:g}% of a head", 100 * rotary.percent);
    if (rotary.interleaved) text += ", interleaved";
    if (rotary.interpolation != 1) text += fmt::format(", scaled by {}", rotary.interpolation);
    if (rotary.llama3) text += fmt::format(", LLaMA 3 scaling by {}", rotary.llama3->factor);
    if (rotary.yarn)
      text +=
          fmt::format(", YaRN by {} from {}", rotary.yarn->factor, rotary.yarn->original_positions);
    if (rotary.long_rope)
      text += fmt::format(", LongRoPE past {}", rotary.long_rope->original_positions);
    if (rotary.dynamic)
      text += fmt::format(", dynamic past {}", rotary.dynamic->original_positions);
  }
  if (model.attention_window > 0) text += fmt::format(", window {}", model.attention_window);
  return text;
}

std::string describe_blocks(const ModelSpec& model) {
  const char* biases = model.qkv_bias ? "QKV bias only" : "no biases";
  if (model.linear_bias) biases = "biases";
  return fmt::format("{}{} (epsilon {}), {}, {}",
                     model.norm.kind == NormKind::rms ? "RMSNorm" : "LayerNorm",
                     model.norm.zero_centered ? " 1p" : "", model.norm.epsilon,
                     setting_name(model.activation), biases);
}

std::string describe_tower(const TowerConfig& tower) {
  return fmt::format("{}, {} of {} layers, hidden {}, MLP {}, {} heads of {}", name_of(tower.kind),
                     tower.used_layers(), tower.layers, tower.hidden, tower.ffn_hidden, tower.heads,
                     tower.head_size);
}

std::string describe_projector(const VisionConfig& vision) {
  if (!vision.has_projector()) return "none yet";
  const TowerConfig& tower = vision.tower;
  return fmt::format("width {}, {} embeddings for a tile of {} x {} pixels in patches of {}",
                     vision.projector.width, vision.embeddings_per_tile(), tower.tile_width,
                     tower.tile_height, tower.patch);
}

std::string describe_optimizer(const std::optional<OptimizerProgress>& optimizer) {
  if (!optimizer) return "not saved";
  const LrSchedule schedule(optimizer->schedule, optimizer->schedule_position);
  std::string text =
      fmt::format("{} after {} steps, next learning rate {:.4g}", optimizer->rule().title,
                  format_count(optimizer->steps), schedule.learning_rate());
  if (optimizer->loss_scale) text += fmt::format(", loss scale {}", optimizer->loss_scale->scale);
  return text;
}

}  // namespace

void expect_complete(const Checkpoint& checkpoint) {
  const CheckpointInfo& info = checkpoint.info();
  for (const auto& [name, shape] : logical_tensors(info.model)) {
    expect_tensor(checkpoint, name, shape);
    if (!info.training || !info.training->optimizer || is_buffer(name)) continue;
    if (info.model.adapter && !is_adapter_tensor(name)) continue;
    const bool may_be_frozen = info.model.vision && !name.starts_with(kProjectorPrefix);
    const UpdateRule& rule = info.training->optimizer->rule();
    const bool whole_matrix = checkpoint.find(std::string(rule.states.back()) + name).has_value();
    for (size_t state = 0; const std::string_view prefix : rule.states) {
      if (!rule.keeps(state++, whole_matrix)) continue;
      if (may_be_frozen && !checkpoint.find(std::string(prefix) + name)) continue;
      expect_tensor(checkpoint, std::string(prefix) + name, shape);
    }
  }
}

void verify_checkpoint(const Checkpoint& checkpoint) {
  expect_complete(checkpoint);
  checkpoint.verify_files();
  if (const auto& heritage = checkpoint.info().heritage) CarriedTensors(heritage->tensors).verify();
  RunBuffer buffer;
  for (const std::string& name : checkpoint.tensor_names()) {
    const auto [shape, dtype] = checkpoint.find(name).value();
    const int64_t step = 16 * rows_per_run(shape, dtype);
    for (int64_t row = 0; row < shape.rows; row += step) {
      const Tensor run = buffer.take(dtype, {std::min(step, shape.rows - row), shape.cols});
      const TensorPiece piece{name, shape, row, 0, run};
      checkpoint.read({&piece, 1});
    }
  }
}

std::string describe_checkpoint(const Checkpoint& checkpoint) {
  const CheckpointInfo& info = checkpoint.info();
  const ModelSpec& model = info.model;
  const Totals totals = totals_of(checkpoint);
  std::string text;
  const auto line = [&](std::string_view label, std::string_view value) {
    text += fmt::format("{:<12}{}\n", label, value);
  };
  line("checkpoint", fmt::format("{} ({})", info.folder.string(), format_name(info.format)));
  line("parameters", format_count(parameter_count(model)));
  line("model",
       fmt::format("{} layers, hidden {}, MLP {}, {} heads of {} in {} groups", model.layers,
                   model.hidden, model.ffn_hidden, model.heads, model.head_size, model.kv_groups));
  line("blocks", describe_blocks(model));
  line("positions", describe_positions(model));
  for (const SetOption& option : set_options(model)) line("option", option.text());
  if (const DeltaNetShape& shape = model.delta_net; !model.delta_net_layers.empty()) {
    line("DeltaNet", fmt::format("{} key heads of {}, {} value heads of {}, convolution over {}",
                                 shape.key_heads, shape.key_size, shape.value_heads,
                                 shape.value_size, shape.conv_width));
  }
  if (model.vision) {
    line("tower", describe_tower(model.vision->tower));
    line("projector", describe_projector(*model.vision));
  }
  if (const auto& retro = model.retro) {
    line("retro", fmt::format("chunks of {}, {} neighbours of {}, {} encoder layers, gate {}",
                              retro->chunk_length, retro->neighbours, retro->neighbour_length(),
                              retro->encoder_layers, retro->attention_gate));
  }
  if (const auto& adapter = model.adapter) {
    const AdaptedModule& first = adapter->modules.front();
    line("adapter",
         fmt::format("LoRA with {} parameters on {} modules, the first of rank {} and alpha {:g}",
                     format_count(trainable_parameter_count(model, {})), adapter->modules.size(),
                     first.rank, first.alpha));
    line("base", adapter->base.folder + (adapter->nf4 ? ", held in NF4" : ""));
  }
  line("vocabulary", fmt::format("{}{}, {} output", format_count(model.vocab_size),
                                 info.vocab_may_be_padded ? " (may include padding)" : "",
                                 model.tied_output ? "tied" : "untied"));
  line("tokenizer", info.tokenizer ? setting_name(info.tokenizer->kind) : "none");
  if (info.chat_template) line("chat format", info.chat_template->name);
  line("tensors", fmt::format("{}, {} in {}", format_count(totals.tensors),
                              format_bytes(static_cast<double>(totals.bytes)), totals.dtypes));
  if (!info.training) return text;

  const Progress& progress = info.training->progress;
  line("progress", fmt::format("iteration {}, {} samples, {} tokens", progress.iteration,
                               format_count(progress.samples), format_count(progress.tokens)));
  line("optimizer", info.optimizer_fault.empty() ? describe_optimizer(info.training->optimizer)
                                                 : "cannot be read: " + info.optimizer_fault);
  std::string flags;
  for (const std::string& word : info.training->flags) flags += (flags.empty() ? "" : " ") + word;
  if (!flags.empty()) line("flags", flags);
  return text;
}

std::string describe_checkpoint_as_json(const Checkpoint& checkpoint) {
  const CheckpointInfo& info = checkpoint.info();
  std::vector<OrderedJson> tensors;
  for (const std::string& name : checkpoint.tensor_names()) {
    const auto [shape, dtype] = checkpoint.find(name).value();
    tensors.push_back(
        {{"name", name}, {"shape", {shape.rows, shape.cols}}, {"dtype", name_of(dtype)}});
  }
  return json_text(
      {{"kind", "checkpoint"},
       {"format", format_name(info.format)},
       {"folder", info.folder.string()},
       {"iteration",
        info.training ? OrderedJson(info.training->progress.iteration) : OrderedJson()},
       {"parameters", parameter_count(info.model)},
       {"bytes", totals_of(checkpoint).bytes},
       {"model", settings_json(info.model)},
       {"vocab_may_be_padded", info.vocab_may_be_padded},
       {"tokenizer",
        info.tokenizer ? OrderedJson(setting_name(info.tokenizer->kind)) : OrderedJson()},
       {"chat_template", info.chat_template ? settings_json(*info.chat_template) : OrderedJson()},
       {"image_format", info.image_format ? settings_json(*info.image_format) : OrderedJson()},
       {"training", info.training ? settings_json(*info.training) : OrderedJson()},
       {"tensors", tensors}});
}

}  // namespace bevatron
