#include "formats/megatron/writer.h"

#include <numeric>

#include "base/numbers.h"
#include "checkpoint/folders.h"
#include "checkpoint/tokenizer_copy.h"
#include "formats/image_format_copy.h"
#include "formats/megatron/advice.h"
#include "formats/megatron/fitting.h"
#include "formats/megatron/optimizer_writer.h"
#include "formats/megatron/retro.h"
#include "formats/megatron/tensors.h"
#include "formats/megatron/vision.h"
#include "formats/template_copy.h"

namespace bevatron::megatron {
namespace {

/// Makes zeros of the tower's layers from `first` on, so that they pass their input through.
void blank_tower_layers(std::vector<Parameter>& parameters, int64_t first) {
  const std::string prefix = fmt::format("{}{}", kVisionPrefix, kLayerPrefix);
  for (Parameter& parameter : parameters) {
    const auto within = split_layer_name(parameter.tensor.name, prefix);
    if (within && within->layer >= first) parameter.tensor.segments.clear();
  }
}

std::vector<Parameter> rank_parameters(const ModelSpec& model, const ModelSlice& slice) {
  std::vector<Parameter> decoder = slice_parameters(model, slice);
  if (!model.vision) return decoder;
  std::vector<Parameter> all;
  if (slice.has_embedding) {
    all = vision_parameters(model, slice.grid.tp, slice.tp_rank(),
                            ceil_div(model.vision->tower.heads, slice.grid.tp));
  }
  for (Parameter& parameter : decoder) {
    parameter.tensor.name.insert(0, kDecoderPrefix);
    all.push_back(std::move(parameter));
  }
  return all;
}

/// Transformer Engine's linear layers keep their fp8 scales under a key that local ones expect too.
bool has_extra_state(const ForeignTensor& tensor) {
  const std::string& name = tensor.name;
  const bool first = name.ends_with(".weight") || name.ends_with(".weight0");
  return (first && name.find(".linear_") != name.npos) || name.ends_with("eh_proj.weight");
}

void write_rank_file(const Checkpoint& source, const CheckpointInfo& info,
                     const ExportLayout& layout, const ModelSlice& slice, const Path& path) {
  TorchWriter writer;
  const auto pickle = [&](const ForeignTensor& tensor, DType dtype) {
    return writer.tensor(dtype, tensor.stored_dims(),
                         [&source, tensor, dtype](const TorchWriter::Sink& sink) {
                           stream_rows(source, tensor, dtype, sink);
                         });
  };
  const bool with_adam = info.training && info.training->optimizer;
  std::vector<std::pair<std::string, Pickled>> model;
  // Megatron passes over the keys that it does not know, so each version finds its own.
  const auto add = [&](const std::string& key, const Pickled& value) {
    model.emplace_back(key, value);
    if (const auto newer = newer_name(key)) model.emplace_back(*newer, value);
  };
  std::vector<PickledAdamTensors> adam;
  std::vector<Parameter> parameters = rank_parameters(info.model, slice);
  if (const auto& vision = source.info().model.vision) {
    blank_tower_layers(parameters, vision->tower.used_layers());
  }
  for (const auto& [tensor, duplicate] : parameters) {
    const bool trained = !tensor.name.ends_with(kExpertBiasName);
    add(tensor.name, pickle(tensor, trained ? layout.dtype : DType::f32));
    if (has_extra_state(tensor) && !info.model.retro)
      add(tensor.name.substr(0, tensor.name.rfind('.')) + "._extra_state", Pickled());
    if (!with_adam || !trained) continue;
    adam.push_back({tensor.vector, is_of_experts(tensor.name),
                    pickle(tensor.with_prefix(kAdamMeanPrefix), DType::f32),
                    pickle(tensor.with_prefix(kAdamVariancePrefix), DType::f32)});
    if (layout.dtype != DType::f32) adam.back().master = pickle(tensor, DType::f32);
  }

  Pickled::Entries root = with_adam ? optimizer_entries(*info.training->optimizer, adam, layout,
                                                        info.model.linear_bias, writer)
                                    : Pickled::Entries();
  root.insert(root.begin(),
              {{"args", pickle_arguments(info, layout)},
               {"checkpoint_version", 3.0},
               {"iteration", info.training ? info.training->progress.iteration : 0},
               {"model", info.model.retro ? legacy_model(model)
                                          : Pickled::dict({model.begin(), model.end()})}});
  writer.write(path, Pickled::dict(root));
}

}  // namespace

LoadingAdvice write(const Checkpoint& source, CheckpointInfo info, const Path& folder,
                    const ConvertOptions& options, const Log& log) {
  const ExportLayout layout =
      fit_export(info, source.find("embedding.words.weight").value().dtype, options, log);
  const Path iteration = folder / tracked_folder_name(info);
  const StageGrid& grid = layout.grid;
  const int64_t layers = info.model.layers / layout.pp;
  for (int64_t stage = 0; stage < layout.pp; ++stage) {
    for (int64_t place = 0; place < std::lcm(grid.tp, grid.expert_ranks()); ++place) {
      const Path rank = iteration / grid.folder_name(place, stage, layout.pp > 1);
      create_folder(rank);
      write_rank_file(source, info, layout,
                      {grid, place, stage * layers, layers, stage == 0, stage == layout.pp - 1,
                       layout.padded_vocab, layout.layer_kind, layout.grouped_experts},
                      rank / "model_optim_rng.pt");
      sync_folder(rank);
    }
  }
  sync_folder(iteration);
  if (info.tokenizer) TokenizerCopy::of(*info.tokenizer).write_to(folder);
  if (info.chat_template) write_template_copy(*info.chat_template, folder);
  if (info.image_format) write_image_format_copy(*info.image_format, folder);
  write_durably(folder / kTrackerName, tracker_text(info));
  return loading_advice(info, layout);
}

}  // namespace bevatron::megatron
