#pragma once

#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "formats/hugging_face/vision.h"

namespace bevatron::hugging_face {

/// Returns the id that transformers is to replace by image embeddings. A LLaVA's tokenizer, whose
/// files are already in `folder`, gains the token if it lacks it. The id may then be one past the
/// model's rows, and transformers needs a row for it.
int32_t provide_image_token(const CheckpointInfo& info, VisionLayout layout, const Path& folder,
                            const Log& log);

}  // namespace bevatron::hugging_face
