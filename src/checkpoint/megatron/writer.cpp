#include "checkpoint/megatron/writer.h"

#include "base/numbers.h"
#include "checkpoint/folders.h"
#include "checkpoint/image_format_copy.h"
#include "checkpoint/megatron/arguments_writer.h"
#include "checkpoint/megatron/optimizer_writer.h"
#include "checkpoint/megatron/retro.h"
#include "checkpoint/megatron/tensors.h"
#include "checkpoint/megatron/vision.h"
#include "checkpoint/template_copy.h"
#include "checkpoint/tokenizer_copy.h"

namespace bevatron::megatron {
namespace {

void check_layout(const GptConfig& model, const ConvertOptions& options) {
  const auto check = [](const char* flag, int ranks, int64_t size, const char* what) {
    if (ranks >= 1 && size % ranks == 0) return;
    fail<UsageError>("{} {} does not divide the model's {} {}; choose a size that does", flag,
                     ranks, size, what);
  };
  check("--tensor-model-parallel-size", options.tp, model.kv_groups, "key-value heads");
  check("--tensor-model-parallel-size", options.tp, model.ffn_hidden, "MLP channels");
  check("--pipeline-model-parallel-size", options.pp, model.layers, "layers");
  if (model.retro && options.pp > 1) {
    fail<UsageError>("Megatron's Retro has no pipeline; remove --pipeline-model-parallel-size {}",
                     options.pp);
  }
}

/// Why Megatron could not continue from this state; empty if it can.
std::string_view obstacle_in(const OptimizerProgress& progress, const GptConfig& model) {
  if (model.vision) return "it cannot be written for image models";
  if (model.retro) return "only the weights of a Retro model are exported";
  if (!progress.adam) return "the checkpoint does not record Adam's betas and epsilon";
  if (progress.schedule.decay_tokens || progress.schedule.warmup_tokens) {
    return "Megatron has no schedules that count tokens";
  }
  return {};
}

std::vector<Parameter> rank_parameters(const GptConfig& model, const ModelSlice& slice) {
  std::vector<Parameter> decoder = slice_parameters(model, slice);
  if (!model.vision) return decoder;
  std::vector<Parameter> all;
  if (slice.has_embedding) {
    all = vision_parameters(model, slice.tp, slice.tp_rank,
                            ceil_div(model.vision->tower.heads, slice.tp));
  }
  for (Parameter& parameter : decoder) {
    parameter.tensor.name.insert(0, kDecoderPrefix);
    all.push_back(std::move(parameter));
  }
  return all;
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
  std::vector<PickledAdamTensors> adam;
  for (const auto& [tensor, duplicate] : rank_parameters(info.model, slice)) {
    model.emplace_back(tensor.name, pickle(tensor, layout.dtype));
    if (tensor.name.find(".linear_") != std::string::npos && !tensor.vector && !info.model.retro) {
      // Transformer Engine's layers expect this key, where they keep their fp8 scales.
      model.emplace_back(tensor.name.substr(0, tensor.name.rfind('.')) + "._extra_state",
                         Pickled());
    }
    if (!with_adam) continue;
    adam.push_back({tensor.vector, pickle(tensor.with_prefix(kAdamMeanPrefix), DType::f32),
                    pickle(tensor.with_prefix(kAdamVariancePrefix), DType::f32)});
    if (layout.dtype != DType::f32) adam.back().master = pickle(tensor, DType::f32);
  }

  Pickled::Entries root =
      with_adam ? optimizer_entries(*info.training->optimizer, adam, writer) : Pickled::Entries();
  root.insert(root.begin(),
              {{"args", pickle_arguments(info, layout)},
               {"checkpoint_version", 3.0},
               {"iteration", info.training ? info.training->progress.iteration : 0},
               {"model", info.model.retro ? legacy_model(model)
                                          : Pickled::dict({model.begin(), model.end()})}});
  writer.write(path, Pickled::dict(root));
}

}  // namespace

void write(const Checkpoint& source, CheckpointInfo info, const Path& folder,
           const ConvertOptions& options, const Log& log) {
  GptConfig& model = info.model;
  check_layout(model, options);
  if (model.vision) fit_vision(*model.vision, options.tp, log);
  model.qkv_bias |= model.linear_bias;  // Megatron cannot leave only this one out; it becomes zero.
  if (info.training && info.training->optimizer) {
    const std::string_view obstacle = obstacle_in(*info.training->optimizer, model);
    if (!obstacle.empty()) {
      log.warn("the optimizer state is left out, because {}", obstacle);
      info.training->optimizer.reset();
    }
  }
  const DType stored = source.find("embedding.words.weight").value().dtype;
  const ExportLayout layout{options.tp, options.pp,
                            round_up(model.vocab_size, model.vocab_multiple * options.tp),
                            options.dtype.value_or(stored == DType::f64 ? DType::f32 : stored)};

  const Path iteration = folder / tracked_folder_name(info);
  const int64_t layers = model.layers / layout.pp;
  for (int64_t stage = 0; stage < layout.pp; ++stage) {
    for (int64_t tp_rank = 0; tp_rank < layout.tp; ++tp_rank) {
      const Path rank = iteration / rank_folder_name(tp_rank, stage, layout.pp > 1);
      create_folder(rank);
      write_rank_file(source, info, layout,
                      {layout.tp, tp_rank, stage * layers, layers, stage == 0,
                       stage == layout.pp - 1, layout.padded_vocab},
                      rank / "model_optim_rng.pt");
      sync_folder(rank);
    }
  }
  sync_folder(iteration);
  if (info.tokenizer) TokenizerCopy::of(*info.tokenizer).write_to(folder);
  if (info.chat_template) write_template_copy(*info.chat_template, folder);
  if (info.image_format) write_image_format_copy(*info.image_format, folder);
  write_durably(folder / kTrackerName, tracker_text(info));
  if (info.training) {
    log.info(
        "In Megatron, load it with --no-load-rng{}.",
        info.training->optimizer ? " and without --use-distributed-optimizer" : " --no-load-optim");
  }
}

}  // namespace bevatron::megatron
