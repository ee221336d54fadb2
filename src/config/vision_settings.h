#pragma once

#include <optional>

#include "checkpoint/checkpoint.h"
#include "config/findings.h"
#include "models/execution.h"

// The model flags of vision-language models. `saved` may be null.

namespace bevatron {

/// Whether the checkpoint or the flags give the model a tower.
bool is_image_model(const Flags& flags, const CheckpointInfo* saved);

/// The tower and what becomes of its output, but no new projector. Nothing for a model of text.
std::optional<VisionConfig> read_tower(const Flags& flags, const CheckpointInfo* saved,
                                       Findings& findings);

/// Whether --language-model-type takes the place of --ffn-hidden-size.
bool type_sets_ffn(const Flags& flags);
/// Forces on a new decoder what --language-model-type stands for.
void apply_language_model_type(ModelSpec& model, const Flags& flags, const CheckpointInfo* saved,
                               Findings& findings);

/// Gives a complete decoder its tower and projector, if it is to have them, and positions for
/// `seq_length` tokens.
void add_vision(ModelSpec& model, const Flags& flags, const CheckpointInfo* saved,
                int64_t seq_length, Findings& findings);

/// Reads what is frozen and recomputed, and checks that the image side divides over `tp` ranks.
void read_vision_execution(ExecutionConfig& execution, const Flags& flags, const ModelSpec& model,
                           int tp, Findings& findings);

}  // namespace bevatron
