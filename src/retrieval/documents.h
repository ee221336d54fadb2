#pragma once

#include <cstdint>

#include "data/index_file.h"
#include "params/param.h"

namespace bevatron::retrieval {

/// The number of the document that holds `sequence`.
int64_t find_document(const IndexFile& index, int64_t sequence);

/// The sequences of that document.
IndexRange whole_document(const IndexFile& index, int64_t sequence);

}  // namespace bevatron::retrieval
