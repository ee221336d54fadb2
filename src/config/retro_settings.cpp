#include "config/retro_settings.h"
#include "config/instruction_settings.h"

namespace bevatron {
namespace {

constexpr std::string_view kAdd = "--retro-add-retriever";

/// Applies a flag, and says so where that changes a checkpoint's setting.
template <class T>
void take(std::string_view flag, T& field, const Flags& flags, const CheckpointInfo* saved,
          Findings& findings) {
  if (!flags.has(flag)) return;
  T wanted{};
  if constexpr (std::is_integral_v<T>) {
    wanted = flags.integer(flag).value();
  } else {
    wanted = flags.real(flag).value();
  }
  if (saved != nullptr && wanted != field) {
    findings.warn("{} asks for {}, but {} has {}; the flag wins", flag, wanted,
                  saved->folder.string(), field);
  }
  field = wanted;
}

}  // namespace

std::optional<RetroConfig> read_retro(const Flags& flags, const CheckpointInfo* saved,
                                      Findings& findings) {
  std::optional<RetroConfig> retro = saved != nullptr ? saved->model.retro : std::nullopt;
  if (!retro && !flags.has(kAdd)) {
    findings.idle_without(
        kAdd, {"--retro-num-neighbors", "--retro-num-retrieved-chunks", "--retro-attention-gate",
               "--retro-encoder-layers", "--retro-encoder-hidden-dropout",
               "--retro-encoder-attention-dropout"});
    return std::nullopt;
  }
  if (!retro && saved != nullptr) {
    if (flags.command() == Command::eval || generates_text(flags.command())) {
      findings.problem("{} is given, but {} has no weights for it; remove the flag", kAdd,
                       saved->folder.string());
      return std::nullopt;
    }
    findings.note("{} is a plain decoder, so the encoder and the cross-attention start random",
                  saved->folder.string());
    saved = nullptr;
  }
  RetroConfig config = retro.value_or(RetroConfig{});
  const auto layers = flags.integer("--retro-encoder-layers").value();
  if (saved == nullptr) {
    config.encoder_layers = layers;
  } else if (flags.has("--retro-encoder-layers") && layers != config.encoder_layers) {
    findings.problem(
        "--retro-encoder-layers asks for {}, but {} has {}, so its weights do not fit; remove the "
        "flag",
        layers, saved->folder.string(), config.encoder_layers);
  }
  // Megatron's older checkpoints leave the chunk length to the project.
  const bool knows_chunks = saved != nullptr && saved->format == CheckpointFormat::native;
  take("--retro-gpt-chunk-length", config.chunk_length, flags, knows_chunks ? saved : nullptr,
       findings);
  take("--retro-num-neighbors", config.neighbours, flags, saved, findings);
  take("--retro-num-retrieved-chunks", config.retrieved_chunks, flags, saved, findings);
  take("--retro-attention-gate", config.attention_gate, flags, saved, findings);
  take("--retro-encoder-hidden-dropout", config.encoder_hidden_dropout, flags, saved, findings);
  take("--retro-encoder-attention-dropout", config.encoder_attention_dropout, flags, saved,
       findings);
  return config;
}

void check_retro_model(const ModelSpec& model, const Flags& flags, const CheckpointInfo* saved,
                       Findings& findings) {
  if (!model.retro || model.layers == 0) return;
  const RetroConfig& retro = *model.retro;
  if (const int64_t first = first_cross_attention_layer(model.layers); model.layers <= first) {
    const std::string fact = fmt::format(
        "Retro's cross-attention starts in layer {}, so with --num-layers {} the model is a plain "
        "decoder",
        first + 1, model.layers);
    const bool is_new = saved == nullptr || !saved->model.retro;
    if (is_new && flags.command() == Command::train && retro.attention_gate != 0) {
      findings.problem("{}; give it {} layers or more, or remove {}", fact, first + 1, kAdd);
    } else {
      findings.note("{}", fact);
    }
  } else if (retro.attention_gate == 0) {
    findings.note(
        "--retro-attention-gate is 0, so no neighbours are read, and the encoder and the "
        "cross-attention are kept but not run");
  } else if (reads_instructions(flags)) {
    findings.problem(
        "the records of --train-data have no neighbours; give --retro-attention-gate 0, or use "
        "--data-folder");
  } else if (model.positions == PositionKind::learned &&
             retro.neighbour_length() > model.max_positions) {
    findings.problem(
        "a neighbour has --retro-num-retrieved-chunks {} x {} tokens, but the model has only {} "
        "learned positions; raise --max-position-embeddings, or shorten the neighbours",
        retro.retrieved_chunks, retro.chunk_length, model.max_positions);
  }
}

void check_retro_layout(const Flags& flags, const ModelSpec& model, const MeshShape& mesh,
                        Findings& findings) {
  if (!model.retro) return;
  if (mesh.pp > 1) {
    findings.problem(
        "--pipeline-model-parallel-size {} does not go with Retro, whose layers share one "
        "encoding of the neighbours; use tensor or data parallelism",
        mesh.pp);
  }
  if (mesh.tp > 1 && flags.has("--sequence-parallel")) {
    findings.problem(
        "--sequence-parallel does not go with Retro, whose chunks would straddle the ranks; remove "
        "it, and recompute activations to save memory");
  }
}

void read_cyclic_length(RunSchedule& schedule, const Flags& flags, bool is_retro,
                        Findings& findings) {
  for (const std::string_view flag :
       {"--step-batch-size-schedule", "--decrease-batch-size-if-needed"}) {
    if (!is_retro || !flags.has(flag)) continue;
    findings.problem(
        "{} does not go with Retro, whose neighbours are stored for --global-batch-size; remove it",
        flag);
  }
  constexpr std::string_view kFlag = "--retro-cyclic-train-iters";
  const auto iterations = flags.integer(kFlag);
  if (!iterations) return;
  if (!is_retro || flags.text("--dataloader-type") != "cyclic") {
    findings.idle_without(is_retro ? "--dataloader-type cyclic" : kAdd, {kFlag});
    return;
  }
  if (const int64_t planned = schedule.total_iterations(); planned != *iterations) {
    findings.warn("{} ends the run at iteration {}, but the learning rate is planned for {}", kFlag,
                  *iterations, planned);
  }
  schedule.fixed_request = schedule.requested_samples();
  schedule.train_samples.reset();
  schedule.train_iters = iterations;
}

}  // namespace bevatron
