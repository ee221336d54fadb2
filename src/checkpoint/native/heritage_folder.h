#pragma once

#include "checkpoint/heritage.h"
#include "checkpoint/json_fields.h"

// The folder heritage/ of a native checkpoint, and its member of checkpoint.json.

namespace bevatron {

/// `carried` has the tensors of `heritage`, and reads them from `checkpoint` afterwards.
OrderedJson write_heritage(const Heritage& heritage, CarriedTensors& carried,
                           const Path& checkpoint);

/// Checks the small files against their checksums, and that of the tensors for its size.
Heritage read_heritage(const JsonField& fields, const Path& checkpoint);

}  // namespace bevatron
