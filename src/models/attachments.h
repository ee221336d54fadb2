#pragma once

#include "data/microbatch.h"
#include "models/execution.h"
#include "models/spec.h"

// What a model reads besides tokens: the neighbours and the tiles of a sample.

namespace bevatron {

/// Gives `sample` those that the model needs for any sample of its length.
void add_blank_attachments(const ModelSpec& model, Sample& sample);
/// Whether samples of one length may still differ in the memory that they take.
bool attachments_vary(const ModelSpec& model);
/// The work on them that flops_per_sample leaves out.
double attachment_flops(const ModelSpec& model, const FrozenParts& frozen, const Microbatch& batch);
/// Whether what encodes them, and the decoder, can be left out of training.
bool can_freeze_parts(const ModelSpec& model);

}  // namespace bevatron
