#pragma once

#include <memory>

#include "backend/backend.h"
#include "retrieval/embed/bert_folder.h"
#include "retrieval/embed/embedder.h"

namespace bevatron::retrieval {

/// Runs the folder's encoder in fp32 on `backend`, which must outlive the result. A text is cut to
/// `max_length` WordPiece tokens, or to the model's limit.
std::unique_ptr<Embedder> make_bert_embedder(const BertFolder& folder, int64_t max_length,
                                             Backend& backend);

}  // namespace bevatron::retrieval
