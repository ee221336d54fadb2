#pragma once

#include "formats/foreign/importer.h"
#include "formats/megatron/tensors.h"
#include "formats/torch/pickle_reader.h"
#include "formats/torch/torch_writer.h"

// The tower and projector of Megatron's LLaVAModel, which lie on the first pipeline stage.

namespace bevatron::megatron {

inline constexpr std::string_view kDecoderPrefix = "language_model.";
inline constexpr std::string_view kVisionPrefix = "vision_model.";

/// What one of `tp` ranks holds. The tower has `rank_heads` heads on each, and those past its real
/// ones are zeros.
std::vector<Parameter> vision_parameters(const ModelSpec& model, int64_t tp, int64_t tp_rank,
                                         int64_t rank_heads);

/// Adds the same, if the model has a tower, for a rank whose tensors are `found` under the names of
/// core_name().
void add_found_vision(std::vector<Parameter>& parameters, const ModelSpec& model,
                      const ModelSlice& slice, const FoundTensors& found);

/// Nothing if `tensors`, which are those of the first of `tp` ranks, hold no tower. Converters
/// record nothing about it in `args`, so the tensors decide what they can.
std::optional<VisionConfig> read_vision(const PickleFields& args, const FoundTensors& tensors,
                                        int64_t tp, const ModelSpec& decoder);
void add_vision_doubts(const PickleFields& args, const VisionConfig& vision,
                       std::vector<Doubt>& doubts);
/// Nothing unless `args` are those of a multimodal run.
std::optional<ImageFormat> read_image_format(const PickleFields& args, const VisionConfig& vision);

/// Leaves out the layers that never run. What Megatron cannot compute is a UsageError.
void fit_vision(VisionConfig& vision, int64_t tp);
Pickled::Entries vision_arguments(const VisionConfig& vision);

}  // namespace bevatron::megatron
